//! The Intertie peer. Its interface is the `intertie` command and the HTTP API. The hidden modules are shared with
//! the testnet and the tests, and are no part of that interface.

mod api;
mod charts;
#[cfg(not(fuzzing))]
#[doc(hidden)]
pub mod cli;
// No code is generated for what nothing public reaches, which spares the fuzzer's build the whole daemon.
#[cfg(fuzzing)]
mod cli;
#[doc(hidden)]
pub mod config;
mod daemon;
mod export;
mod folder;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzzing;
mod ganglia;
mod keys;
mod launches;
mod location;
#[cfg(test)]
mod references;
#[doc(hidden)]
pub mod screen;
mod serve;
mod system;
mod tes;
mod tls;
mod tokens;

#[doc(hidden)]
pub use keys::key_in;
