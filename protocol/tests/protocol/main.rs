//! Holds the crate to `docs/reference/protocol.md`.
#![cfg(test)]

mod appointments;
mod checks;
mod decoding;
mod evidence;
mod gossip;
mod sample;
mod signatures;
mod typed;
mod vectors;
