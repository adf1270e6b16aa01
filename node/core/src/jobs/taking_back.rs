//! Taking an opportunistic pool's nodes back from its guests, for home jobs and for those in the batch system's queue.

use intertie_policy::{Bug, is_planted, notice_in, to_evict};
use intertie_protocol::{Span, Time};

use super::Jobs;
use super::queue::Lane;
use crate::base::Base;
use crate::capacity::Holder;
use crate::config::SiteConfig;
use crate::provider::Provider;
use crate::timers::Timer;

/// So many jobs of the site's own queue are looked at.
const MOST_LOOKED_AT: usize = 64;
/// How often waiting jobs are looked at if nothing happens. The hours of a rule may begin, for one.
const LOOK_EVERY: Span = Span::minutes(1);

/// The longest notice of the site's opportunistic pools, if it has any.
fn longest_notice(config: &SiteConfig) -> Option<Span> {
    config.pools.iter().filter_map(notice_in).max()
}

/// Evicts these guests, takes them off the list of all, and says whether there were any.
fn evict(
    base: &mut Base,
    provider: &mut Provider,
    guests: &mut Vec<Holder>,
    mut chosen: Vec<Holder>,
) -> bool {
    chosen.sort();
    guests.retain(|guest| chosen.binary_search(guest).is_err());
    for guest in &chosen {
        if let Holder::Contract(.., contract) = guest {
            provider.make_yield(base, *contract);
        }
    }
    !chosen.is_empty()
}

impl Jobs {
    /// Has the guests looked at before the present step ends, as after the batch system's queue has changed.
    pub(crate) fn take_back_soon(&mut self, config: &SiteConfig) {
        if longest_notice(config).is_some() {
            self.plan_soon();
        }
    }

    /// Evicts the guests without which a waiting job would start once their notice is over.
    pub(super) fn take_back_nodes(&self, base: &mut Base, provider: &mut Provider) {
        let Some(notice) = longest_notice(&base.cx.config).filter(|_| !is_planted(Bug::EvictionForgotten))
        else {
            return;
        };
        let (now, latest) = (base.cx.now, base.cx.now + notice);
        let is_late = |start: Time| start > latest;
        let own = self.queue.in_turn(base, &Lane::Home).into_iter();
        let own = own.filter(|id| base.capacity.place_at_home(self.job(*id)).is_some_and(is_late));
        let own: Vec<_> = own.take(MOST_LOOKED_AT).collect();
        if own.is_empty() && !base.capacity.planner().queued_starts().any(is_late) {
            return;
        }
        base.cx.timers.no_later_than(Timer::Yield, now + LOOK_EVERY);
        let mut guests = provider.yielding(base);
        if !guests.is_empty() && base.capacity.planner().queued_starts().any(is_late) {
            let chosen = base.capacity.planner().to_evict_for_queue(&guests, latest, now);
            if evict(base, provider, &mut guests, chosen) {
                base.capacity.enter_load(&mut base.cx);
            }
        }
        for id in own {
            let (job, size) = (self.job(id), self.queue.of(id).size);
            if !guests.is_empty() && base.vos.check_quota_now(&job.request, size, now).is_ok() {
                let chosen =
                    to_evict(&guests, |gone| base.capacity.could_start(Holder::of(job), gone, latest, now));
                if evict(base, provider, &mut guests, chosen) {
                    base.capacity.replan(now);
                    // Another job may have moved up into that room, and then this one needs more.
                    base.cx.wake(Timer::Yield);
                }
            }
        }
    }
}
