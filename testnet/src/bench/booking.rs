//! Reservations at a partner: one at a time from the command line, and many at once through the API.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use intertie::key_in;
use intertie_protocol::{Hash, Keyring, Received};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::bed::Bed;
use super::figure::Figure;
use super::peer::{Kind, Peer};
use super::{Size, median, seconds};
use crate::api::Session;

const IN_FLIGHT: usize = 256;

/// Of the reservation with that number. Each has a CPU for two minutes, and none overlaps another.
fn start_of(number: usize, first: Timestamp) -> Timestamp {
    first + SignedDuration::from_mins(4 * number as i64)
}

fn tomorrow() -> Result<Timestamp> {
    Ok(Timestamp::from_second(Timestamp::now().as_second() + 86_400)?)
}

/// Makes so many, and returns in milliseconds the median of the last hundred up to each count.
fn times_at<const N: usize>(
    counts: [usize; N],
    mut reserve: impl FnMut(Timestamp) -> Result<String>,
) -> Result<[f64; N]> {
    let first = tomorrow()?;
    let times = (0..counts[N - 1]).map(|number| seconds(|| reserve(start_of(number, first))));
    let times = times.collect::<Result<Vec<_>>>()?;
    Ok(counts.map(|count| median(&mut times[count.saturating_sub(100)..count].to_vec()) * 1e3))
}

pub(super) fn reservations(size: Size) -> Result<Vec<Figure>> {
    let (few, many) = (size.of(1000), size.of(10_000));
    let [early, late] = Bed::pair(16).and_then(|bed| {
        let flags = ["reserve", "--at", "partner", "--cpus", "1", "--time", "2m", "--start"];
        times_at([few, many], |start| bed.home().text(&[&flags[..], &[&start.to_string()]].concat()))
    })?;
    let scontrol = |peer: &mut Peer| {
        let line = |at| {
            format!(
                "scontrol create reservation Reservation=r{at} CoreCnt=1 StartTime=uts{at} Duration=2 Users=root"
            )
        };
        times_at([few], |start| peer.sh(&line(start.as_second()))).map(|[time]| time)
    };
    Ok(vec![
        Figure::new(format!("reservation number {few}"), early, "ms")
            .beside("scontrol", Kind::Slurm.measure(scontrol)?),
        Figure::new(format!("reservation number {many}"), late, "ms")
            .beside(format!("number {few}"), early)
            .ratio_at_most(2.0),
    ])
}

/// How many documents all cores can sign and strictly verify in a second.
fn signatures_a_second(bed: &Bed) -> Result<f64> {
    let (key, mut keys) = (key_in(&bed.home().dir)?, Keyring::default());
    keys.add(key.certificate())?;
    let count = || {
        let (since, document) = (Instant::now(), Received { receipt: Hash::of(&[]) });
        let rounds = std::iter::repeat_with(|| keys.verify(&key.sign(document.clone()), key.site()));
        rounds.take_while(|verdict| verdict.is_ok() && since.elapsed() < Duration::from_secs(1)).count()
    };
    Ok(rayon::broadcast(|_| count()).into_iter().sum::<usize>() as f64)
}

/// A reservation is the contract that starts no process. It is answered once proposal, grant and permit are on both disks.
pub(super) fn contracts(size: Size) -> Result<Vec<Figure>> {
    let (bed, first, count) = (Bed::pair(16)?, tomorrow()?, size.of(10_000));
    let session = Session::open(bed.home())?;
    let request =
        |number| json!({ "at": "partner", "cpus": 1, "time_s": 120, "start": start_of(number, first) });
    let check = |reservation: Value| {
        ensure!(reservation["state"] == "booked", "a reservation went wrong: {reservation}");
        Ok(())
    };
    let took = seconds(|| session.post_all("reservations", (0..count).map(request), IN_FLIGHT, check))?;
    let (own, signatures) =
        (|| Figure::new("durable contracts", count as f64 / took, "/s"), signatures_a_second(&bed)?);
    Ok(vec![
        own().beside("two signatures alone", signatures / 2.0),
        own().beside("their three signatures alone", signatures / 3.0),
    ])
}
