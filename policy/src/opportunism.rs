//! Opportunistic pools, whose guests use only idle nodes and yield them to the site's own jobs.
//!
//! Such a pool has an attribute like `opportunistic.30`, which every release passes on. The number is the *notice*: the
//! seconds from an evicted guest's signal until it is killed.

use intertie_protocol::{Name, Pool, Refusal, RuleName, Span};

use crate::portions::figure;

const OPPORTUNISTIC: &str = "opportunistic.";
pub const USUAL_NOTICE: Span = Span::seconds(30);
/// The most times that the guests to evict are tried in order to spare some of them.
const MOST_TRIES: usize = 512;

/// The attribute of an opportunistic pool with this notice.
pub fn opportunistic(notice: Span) -> Name {
    format!("{OPPORTUNISTIC}{}", notice.0.div_ceil(1000)).parse().expect("it is a name")
}

/// The notice that a pool gives its guests, if it is opportunistic.
pub fn notice_in(pool: &Pool) -> Option<Span> {
    figure(pool, OPPORTUNISTIC).map(Span::seconds)
}

/// Refuses a guest that could not be evicted from an opportunistic pool.
pub fn check_yields(pool: &Pool, yields: bool) -> Result<(), Refusal> {
    if yields || notice_in(pool).is_none() {
        return Ok(());
    }
    let reason = format!(
        "pool {} evicts its guests when its own users need it, so it takes only jobs with --rerun that have no set start",
        pool.name
    );
    Err(Refusal::never(RuleName::PoolOpportunistic, reason))
}

/// Chooses guests whose going is `enough`. They come newest first. The oldest have the most work to lose, so they are the
/// first to be spared.
pub fn to_evict<T: Copy>(guests: &[T], mut enough: impl FnMut(&[T]) -> bool) -> Vec<T> {
    if !enough(guests) || enough(&[]) {
        return vec![];
    }
    // Whole stretches are spared at once, so that a few needed guests are found among thousands in a few tries.
    let (mut chosen, mut stretches) = (guests.to_vec(), Vec::from_iter(std::iter::once(0..guests.len())));
    for _ in 0..MOST_TRIES {
        let Some(stretch) = stretches.pop() else { break };
        let rest = [&chosen[..stretch.start], &chosen[stretch.end..]].concat();
        if enough(&rest) {
            chosen = rest;
        } else if stretch.len() > 1 {
            let middle = stretch.start + stretch.len() / 2;
            stretches.extend([stretch.start..middle, middle..stretch.end]);
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::to_evict;

    #[test]
    fn the_newest_guests_that_are_enough_are_evicted_however_many_there_are() {
        let guests: Vec<u32> = (0..5000).collect();
        assert_eq!(to_evict(&guests, |gone| gone.len() >= 3), [0, 1, 2]);
        assert_eq!(to_evict(&guests, |gone| gone.contains(&17) && gone.contains(&4000)), [17, 4000]);
        assert_eq!(to_evict(&guests, |gone| gone.len() == 5000), guests);
        assert!(to_evict(&guests, |_| false).is_empty() && to_evict(&guests, |_| true).is_empty());
    }
}
