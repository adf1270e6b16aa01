//! What an Intertie site decides: who fits where, and when. Nothing here has a clock, a disk or a socket.

mod admission;
mod calendar;
mod gauge;
mod planner;
mod vacancy;
mod wording;

pub use admission::{Demand, check_guest, check_inputs, check_pool, guest_caps, guest_share};
pub use calendar::{Calendar, Cap, Fit, Slot};
pub use planner::{Need, Planner};
pub use vacancy::{room_after, subtract};
