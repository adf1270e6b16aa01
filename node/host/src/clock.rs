//! The site's time. It follows the system's clock through small steps, and keeps its own pace through a jump, which
//! would otherwise expire every deadline at once or stop them all.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::SystemTime;

use intertie_protocol::Time;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The largest step of the system's clock that the site's time follows, in milliseconds. It is well within the skew
/// that an agreement allows.
const LARGEST_STEP: u64 = 10_000;
const UNSET: i64 = i64::MIN;

/// When the machine booted, by the site's time.
static BOOTED: AtomicI64 = AtomicI64::new(UNSET);

/// Lets another process on the machine keep the same time, until the machine boots again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    boot: String,
    booted: i64,
}

fn boot() -> Option<String> {
    let namespace = std::fs::read_link("/proc/self/ns/time").unwrap_or_default();
    Some(format!(
        "{} {}",
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim(),
        namespace.display()
    ))
}

/// Returns the site's time, and the milliseconds by which the system's clock is ahead of it.
fn read() -> (Time, i64) {
    let system = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
    let uptime = clock_gettime(ClockId::Boottime);
    let uptime = uptime.tv_sec * 1000 + uptime.tv_nsec / 1_000_000;
    let booted = BOOTED.load(Ordering::Relaxed);
    let own = booted.saturating_add(uptime);
    if booted != UNSET && own.abs_diff(system) > LARGEST_STEP {
        return (Time(own.max(0) as u64), system.saturating_sub(own));
    }
    BOOTED.store(system - uptime, Ordering::Relaxed);
    (Time(system as u64), 0)
}

pub fn now() -> Time {
    read().0
}

/// The milliseconds by which the system's clock has jumped ahead of the site's time.
pub fn jump() -> Option<i64> {
    Some(read().1).filter(|ahead| *ahead != 0)
}

impl Anchor {
    pub fn present() -> Option<Self> {
        read();
        Some(Self { boot: boot()?, booted: BOOTED.load(Ordering::Relaxed) })
    }

    /// Makes this process keep the anchor's time. It does nothing on another machine, or after a reboot.
    pub fn adopt(&self) {
        if boot().as_ref() == Some(&self.boot) {
            BOOTED.store(self.booted, Ordering::Relaxed);
        }
    }

    pub fn is_near(&self, other: &Self) -> bool {
        self.boot == other.boot && self.booted.abs_diff(other.booted) < LARGEST_STEP / 4
    }
}

/// Reads a typed time in the caller's zone. Where `TZ` names no zone, it takes only what does not depend on one.
pub fn read_locally(read: impl Fn(&Zoned) -> Result<Timestamp, &'static str>) -> Result<Timestamp, String> {
    let now = Zoned::now();
    let time = read(&now)?;
    let elsewhere = || read(&now.with_time_zone(TimeZone::fixed(jiff::tz::offset(1))));
    match std::env::var_os("TZ") {
        Some(name) if now.time_zone().is_unknown() && elsewhere() != Ok(time) => Err(format!(
            "TZ={} names no time zone that this machine knows; write one like Europe/Berlin, or unset it",
            name.display()
        )),
        _ => Ok(time),
    }
}
