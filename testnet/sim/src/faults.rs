//! Breaks the network, the disks and the clocks of a simulated federation, and holds its sites to their promises.
//!
//! [`run`] draws a whole [`Script`] from one seed. A test can instead begin with [`Script::line`], add its own
//! [`Act`]s, and end with [`Script::keeps_the_promises`].

mod appointments;
mod checkers;
mod dealings;
mod dice;
mod governance;
mod history;
mod mishaps;
mod needs;
mod opportunism;
mod pipelines;
mod scenario;
mod script;
mod trial;

use std::collections::BTreeMap;

pub use self::appointments::Use;
pub use self::checkers::Broken;
pub use self::dealings::Move;
pub use self::governance::{USER, vo};
pub use self::history::bearing_on;
pub use self::mishaps::Mishap;
pub use self::pipelines::{Stage, array_of};
pub use self::scenario::at;
pub use self::script::{Act, Script, named};
pub use self::trial::{Verdict, follow, run};

/// How often each kind of thing has happened.
pub type Counts = BTreeMap<&'static str, u64>;
