//! The Intertie peer. Its interface is the `intertie` command and the HTTP API. The hidden modules are shared with
//! the testnet and the tests, and are no part of that interface.

mod api;
#[doc(hidden)]
pub mod backend;
#[doc(hidden)]
pub mod cli;
mod clock;
#[doc(hidden)]
pub mod config;
mod daemon;
mod export;
mod folder;
mod ganglia;
mod jobfile;
mod keys;
mod net;
mod pace;
#[doc(hidden)]
pub mod site;
mod store;
mod tokens;
#[doc(hidden)]
pub mod wrapper;

#[doc(hidden)]
pub use net::bare;
