//! Decides which machine gets each event, command, timer and fact. It keeps no state of its own.

pub mod command;
mod events;
mod facts;
mod greetings;
mod messages;
mod startup;
mod timers;
mod write_offs;
pub(crate) use self::events::on_event;
pub(crate) use self::facts::hand_out_facts;
pub(crate) use self::startup::start_up;
pub(crate) use self::timers::do_what_is_due;
