//! Slowing down one caller or one partner, and nobody else.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

/// So much may be spent at once.
const BURST: Duration = Duration::from_secs(5);

/// Time that is spent, and comes back at a second a second.
pub struct Pace(Mutex<Instant>);

impl Default for Pace {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Pace {
    fn change(&self, change: impl FnOnce(Instant) -> Instant) -> Instant {
        let mut paid_at = self.0.lock().expect("a panic ends the process");
        *paid_at = change(Instant::now().max(*paid_at));
        *paid_at
    }

    pub fn refund(&self, time: Duration) {
        self.change(|paid_at| paid_at.checked_sub(time).unwrap_or(paid_at));
    }

    pub fn charge(&self, time: Duration) {
        self.change(|paid_at| paid_at + time);
    }

    /// Returns when the debt, with this, is within the burst.
    pub async fn spend(&self, time: Duration) {
        let debt = self.change(|paid_at| paid_at + time) - Instant::now();
        if debt > BURST {
            tokio::time::sleep(debt - BURST).await;
        }
    }
}
