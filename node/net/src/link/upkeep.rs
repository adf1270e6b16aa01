//! Looking after a link that is up: measuring it, and ending it when it has no more use.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use intertie_host::clock::now;
use intertie_protocol::{Opening, SiteId, Time};
use tokio::time::{Instant, sleep, timeout};

use super::Link;
use crate::owner::LinkNews;
use crate::{Net, read_value, write_value};

const MEASURE_EVERY: Duration = Duration::from_secs(60);
/// The time that is allowed for a link's replacement to be made, and for messages under way to arrive.
const GRACE: Duration = Duration::from_secs(5);
/// The time that is allowed for a stranger to join, for a search to end, and for a measurement to be answered.
const PATIENCE: Duration = Duration::from_secs(30);

/// The next multiple of the period. All links keep the same beat, so that an idle daemon wakes once for them.
pub(crate) fn next_beat(period: Duration) -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    *FIRST + period * (FIRST.elapsed().div_duration_f64(period) as u32 + 1)
}

pub(super) async fn measure(net: &Net, site: SiteId, link: &Link) -> std::convert::Infallible {
    let ask = async || {
        let mut stream = link.open(super::Purpose::Follow).await?;
        let (sent, began) = (now(), Instant::now());
        write_value(&mut stream, &Opening::Clock).await?;
        let theirs: Time = read_value(&mut stream).await?;
        let round_trip = began.elapsed().as_micros() as u64;
        let offset = (theirs.0 as i64).saturating_sub((sent.0 + round_trip / 2000) as i64);
        io::Result::Ok(LinkNews::Measured { site, round_trip, offset })
    };
    // The first measurement is made at once, for `peers`. The second is not slowed by all that a new link has to say.
    for pause in [GRACE].into_iter().chain(std::iter::repeat(MEASURE_EVERY)) {
        if let Ok(Ok(measured)) = timeout(PATIENCE, ask()).await {
            net.0.owner.note(measured).await;
        }
        sleep(pause).await;
    }
    unreachable!("the pauses never end")
}

/// Waits until the link should be closed, and returns the reason.
pub(super) async fn outlive(net: &Net, site: SiteId, link: &Link) -> &'static str {
    let (mut was_replaceable, mut last_use) = (false, Instant::now());
    loop {
        tokio::time::sleep_until(next_beat(GRACE)).await;
        let has_direct = net.link(site).is_some_and(|best| best.is_direct());
        let is_replaceable = !net.is_rightly_judged(link) || has_direct && !link.is_direct();
        if is_replaceable && was_replaceable {
            return "another link takes its place";
        }
        was_replaceable = is_replaceable;
        let way = link.way();
        let is_wanted = net.diallers().contains_key(&site);
        let is_of_use = match (is_wanted, way.dialled) {
            (true, _) => true,
            (false, true) => {
                net.0.links.borrow().values().flatten().any(|one| one.way().relay == Some(way.peer))
            }
            (false, false) => way.admitted || net.0.owner.knows(site).await,
        };
        if is_of_use {
            last_use = Instant::now();
        } else if last_use.elapsed() >= PATIENCE {
            return if way.dialled { "it is not needed" } else { "it has no agreement" };
        }
    }
}
