//! The Intertie peer. Its interface is the `intertie` command and the HTTP API. The hidden modules are shared with
//! the testnet and the tests, and are no part of that interface.

mod api;
#[doc(hidden)]
pub mod backend;
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub mod cli;
// No code is generated for what nothing public reaches, which spares the fuzzer's build the whole daemon.
#[cfg(fuzzing)]
mod cli;
#[doc(hidden)]
pub mod config;
mod daemon;
mod delivery;
mod deputy;
mod export;
mod folder;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
mod ganglia;
mod jobfile;
mod keys;
mod launches;
mod mandate;
mod net;
mod pace;
#[cfg(test)]
mod references;
mod selection;
mod tarball;
mod tokens;
#[doc(hidden)]
pub mod wrapper;

#[doc(hidden)]
pub use net::bare;
