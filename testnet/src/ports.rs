//! Loopback ports for daemons that are yet to start.

use std::net::{TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

/// Below those that the kernel hands out: any connection might take one of those while a daemon is down.
const PORTS: Range<usize> = 10_000..32_000;

/// The first of so many in a row, which this process has not given out yet. Each process begins at another place.
pub(crate) fn free(count: u16) -> Result<u16> {
    static GIVEN: AtomicUsize = AtomicUsize::new(0);
    let next = || {
        let place = std::process::id() as usize * 257 + GIVEN.fetch_add(count.into(), Ordering::Relaxed);
        (PORTS.start + place % PORTS.len()) as u16
    };
    let is_free =
        |port| TcpListener::bind(("127.0.0.1", port)).is_ok() && UdpSocket::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(next)
        .take(PORTS.len())
        .find(|first| (*first..first + count).all(is_free))
        .context("no port on 127.0.0.1 is free")
}

pub(crate) fn free_address() -> Result<String> {
    Ok(format!("127.0.0.1:{}", free(1)?))
}
