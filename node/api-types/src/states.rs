//! The states that the API shows. Each is written as one word.

use std::fmt;

use intertie_core::JobState;
use serde::{Deserialize, Serialize};

macro_rules! states {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $name {
            $(#[serde(rename = $word)] $variant,)*
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
                to.write_str(self.as_str())
            }
        }
    };
}

states! {
    /// Where a job stands.
    JobStatus {
        Waiting = "waiting",
        Running = "running",
        Done = "done",
        Failed = "failed",
        Cancelled = "cancelled",
        Lost = "lost",
        Partial = "partial",
    }
}

states! {
    /// Where a reservation stands, or one part of a reservation or of a split job.
    BookingStatus {
        Booking = "booking",
        Booked = "booked",
        Open = "open",
        Closing = "closing",
        Over = "over",
        Running = "running",
        Done = "done",
        Failed = "failed",
        Cancelled = "cancelled",
        Lost = "lost",
        Partial = "partial",
    }
}

states! {
    /// Where a reservation stands at the site that owns its nodes.
    ClusterStatus {
        Granted = "granted",
        Booked = "booked",
        SettingUp = "setting-up",
        Ready = "ready",
        Open = "open",
        Closing = "closing",
        TearingDown = "tearing-down",
        HeldBack = "held-back",
    }
}

states! {
    /// Where an offer or an agreement stands.
    AgreementStatus {
        Proposed = "proposed",
        Active = "active",
        Ended = "ended",
        Rejected = "rejected",
    }
}

states! {
    /// Where another site's job or reservation stands at this site.
    GuestStatus {
        Booked = "booked",
        Running = "running",
        Ending = "ending",
        Ended = "ended",
    }
}

states! {
    /// Whether a VO still exists.
    VoStatus {
        Active = "active",
        Dissolved = "dissolved",
    }
}

impl JobStatus {
    /// A job that is placed still counts as waiting until it has started.
    pub fn of(state: JobState, has_started: bool) -> Self {
        match state {
            JobState::Placed if has_started => Self::Running,
            JobState::Waiting | JobState::Placed => Self::Waiting,
            JobState::Done(_) => Self::Done,
            JobState::Failed(_) => Self::Failed,
            JobState::Cancelled(_) => Self::Cancelled,
            JobState::Lost(_) => Self::Lost,
            JobState::Partial(_) => Self::Partial,
        }
    }
}

impl BookingStatus {
    /// The state of one part of a reservation or of a split job.
    pub fn of_part(status: JobStatus, is_reservation: bool) -> Self {
        match status {
            JobStatus::Waiting => Self::Booked,
            JobStatus::Running if is_reservation => Self::Open,
            JobStatus::Running => Self::Running,
            JobStatus::Done if is_reservation => Self::Over,
            JobStatus::Done => Self::Done,
            JobStatus::Failed => Self::Failed,
            JobStatus::Cancelled => Self::Cancelled,
            JobStatus::Lost => Self::Lost,
            JobStatus::Partial => Self::Partial,
        }
    }
}
