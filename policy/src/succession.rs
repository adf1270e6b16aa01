//! How a VO outlives its keeper without ever having two.
//!
//! Each report of the *heir* to the keeper is a promise not to take over for the time that the charter names. The keeper
//! signs only while it holds such a promise, and the heir takes over only once its last promise has run out. So the keeper
//! has stopped before the heir begins, even if it is alive and only cut off.

use intertie_protocol::{Charter, Release, SiteId, Tally, Time};

use crate::allowances::LEASE_MARGIN;
use crate::planted::{Bug, is_planted};

/// The heir's first version is so much higher than the last that it knows, since the keeper may have signed more.
pub const LEAP: u64 = 1_000_000_000;

/// Whether the keeper may sign another version. `promise` is the heir's last release.
pub fn may_sign(charter: &Charter, promise: Option<&Release>, now: Time) -> bool {
    let Some(heir) = charter.heir.filter(|_| !is_planted(Bug::KeeperUnfenced)) else { return true };
    promise.is_some_and(|promise| promise.version >= heir.must_see && now < promise.issued + heir.after)
}

/// When the heir may take over, if it has made no promise later than `promised`.
pub fn recoverable_at(charter: &Charter, promised: Time) -> Option<Time> {
    charter.heir.filter(|heir| !heir.is_dismissed).map(|heir| promised + heir.after + LEASE_MARGIN)
}

/// Returns the version with which the heir takes over. `releases` are what the other holders have last told it.
///
/// The keeper may have signed versions that the heir has never seen, and so any holder may have anything until it answers or
/// a whole lease has passed. A holder that still goes by `last` keeps its allowance, since nobody else can have been given it.
/// What any other had is remembered as its excess.
pub fn recover(last: &Charter, heir: SiteId, releases: &[(SiteId, &Release)], now: Time) -> Charter {
    let mut charter = Charter {
        version: last.version + LEAP,
        edition: last.edition + LEAP,
        issued: now,
        keeper: heir,
        heir: None,
        handovers: last.handovers.saturating_add(1),
        ..last.clone()
    };
    for (index, holder) in charter.holders.iter_mut().enumerate() {
        let is_current = |(site, release): &(SiteId, &Release)| {
            *site == holder.site && release.version == last.version && release.issued + LEASE_MARGIN > now
        };
        let keeps = holder.expires > now
            && holder.site != last.keeper
            && (holder.site == heir || releases.iter().any(is_current));
        holder.expires = holder.expires.max(now + last.lease);
        for allowance in charter.groups.iter_mut().filter_map(|group| group.allowances.get_mut(index)) {
            if !keeps {
                (allowance.cap, allowance.nominal, allowance.excess) =
                    (Tally::ZERO, Tally::ZERO, allowance.held);
            }
            allowance.held = Tally::UNLIMITED;
        }
    }
    charter
}
