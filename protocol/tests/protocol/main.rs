//! Holds the crate to `docs/protocol.md`.
#![cfg(test)]

mod appointments;
mod checks;
mod decoding;
mod evidence;
mod sample;
mod signatures;
mod typed;
mod vectors;
