//! Backing off a site that takes jobs and loses them. It would otherwise draw them all, since it always has room.

use intertie_protocol::{Span, Time};

const FIRST_PAUSE: Span = Span::seconds(5);
const LONGEST_PAUSE: Span = Span::days(1);

/// Of a site that has swallowed a job, and has not run one since.
#[derive(Clone, Copy, Debug, Default)]
pub struct Suspicion {
    strikes: u32,
    last_strike: Time,
    /// When it may have its next job, as a probe.
    pub until: Time,
}

impl Suspicion {
    fn pause(&self) -> Span {
        (FIRST_PAUSE * (1 << (2 * self.strikes.clamp(1, 16) - 2))).min(LONGEST_PAUSE)
    }

    /// Whether a job that was sent then says anything new. One power cut loses many, and counts once.
    pub fn is_news(&self, sent: Time) -> bool {
        sent > self.last_strike
    }

    pub fn strike(&mut self, sent: Time, now: Time) {
        if self.is_news(sent) {
            (self.strikes, self.last_strike) = (self.strikes + 1, now);
            self.until = now + self.pause();
        }
    }

    /// The site has been sent a job.
    pub fn probe(&mut self, now: Time) {
        self.until = now + self.pause();
    }
}
