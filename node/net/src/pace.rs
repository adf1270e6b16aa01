//! Slows down one caller or one partner, and nobody else.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

/// The most time that may be spent at once without waiting.
const BURST: Duration = Duration::from_secs(5);

/// A budget of time, which refills by one second every second.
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

    /// Spends `time`, and waits until the debt is no larger than the burst.
    pub async fn spend(&self, time: Duration) {
        let debt = self.change(|paid_at| paid_at + time) - Instant::now();
        if debt > BURST {
            tokio::time::sleep(debt - BURST).await;
        }
    }
}
