//! One partner's jobs at a host, while another partner floods that host and reads no answer.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use intertie::key_in;
use intertie::screen::{Screen, table};
use intertie_net::bare::BareLink;
use intertie_protocol::{Message, Proposal, Signed, Span, Time, Want, Wish, WorkingKey, codec};
use serde::Serialize;
use serde_json::json;

use super::bed::{await_done, idle_job, submit};
use super::{Size, median};
use crate::federation::Federation;
use crate::member::Member;

const QUIET: Duration = Duration::from_secs(4);
/// Long enough to be well past the burst that a site allows.
const FLOOD: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Nonsense,
    LargestFrames,
    LedgerRequests,
    ContractsCancelled,
    SignedProposals,
}

#[derive(Serialize)]
struct Measured {
    flood: Kind,
    frames_sent: u64,
    quiet_ms: f64,
    flooded_ms: f64,
    ratio: f64,
    slowest_ms: f64,
    peak_memory_mib: u64,
}

/// A partner with a real agreement, whose daemon has made way for this.
struct Flooder {
    key: WorkingKey,
    host: String,
    model: Signed<Proposal>,
}

impl Flooder {
    fn new(rude: &Member, host: &Member) -> Result<Self> {
        let job = rude.json(&["run", "--at", &host.name, "--time", "1m", "--", "true"])?;
        let export = rude.json(&["contract", "export", job["id"].as_str().context("a job has no id")?])?;
        let model = Signed::from_bytes(hex::decode(export["proposal"].as_str().unwrap_or_default())?)?;
        rude.stop()?;
        let host = host.json(&["status"])?["addresses"][0].as_str().context("a site has no address")?.into();
        Ok(Self { key: key_in(&rude.dir)?, host, model })
    }

    fn frames(&self, kind: Kind, nonce: u64) -> Vec<Vec<u8>> {
        let propose = || {
            let now = Time(jiff::Timestamp::now().as_millisecond() as u64);
            let (permit_by, start_by) = (now + Span::minutes(1), now + Span::days(1));
            let model = Proposal::clone(&self.model);
            let proposal = self.key.sign(Proposal { nonce, not_before: now, permit_by, start_by, ..model });
            (proposal.id(), codec::encode(&Message::Propose { proposal, certificate: None }))
        };
        match kind {
            Kind::Nonsense => vec![b"not a message".into()],
            Kind::LargestFrames => vec![vec![0xff; codec::LARGEST]],
            Kind::LedgerRequests => vec![codec::encode(&Message::Recall { id: nonce, after: None })],
            Kind::SignedProposals => vec![propose().1],
            Kind::ContractsCancelled => {
                let (contract, proposal) = propose();
                let cancel = Want { contract, permit: None, task: None, wish: Wish::Cancel, received: None };
                vec![proposal, codec::encode(&Message::Want(cancel))]
            }
        }
    }

    /// As fast as the host takes them, calling again if it hangs up. Returns how many frames it sent.
    fn flood(&self, kind: Kind, span: Duration) -> Result<u64> {
        let (end, mut sent, mut rng) = (Instant::now() + span, 0, fastrand::Rng::with_seed(kind as u64));
        while Instant::now() < end {
            let mut link = BareLink::greet(&self.host, &self.key)?;
            for frame in std::iter::repeat_with(|| self.frames(kind, rng.u64(..))).flatten() {
                link.patience = end.saturating_duration_since(Instant::now());
                if link.patience.is_zero() || link.send(&frame).is_err() {
                    break;
                }
                sent += 1;
            }
        }
        Ok(sent)
    }
}

/// Returns the milliseconds that each job takes from its submission until it is done, one after another.
fn time_jobs(home: &Member, host: &Member, span: Duration) -> Result<Vec<f64>> {
    let job = idle_job(host);
    let (end, mut times) = (Instant::now() + span, Vec::new());
    while Instant::now() < end {
        let since = Instant::now();
        await_done(home, &submit(home, &job)?)?;
        times.push(since.elapsed().as_secs_f64() * 1e3);
    }
    Ok(times)
}

fn measure(federation: &Federation, size: Size) -> Result<Vec<Measured>> {
    let [quiet, span] = [QUIET, FLOOD].map(|span| span / size.0 as u32);
    let [host, polite, rude] = &federation.members[..] else { unreachable!("there are three sites") };
    federation.start(&["--give", "cpus=4", "--take", "cpus=4"])?;
    let flooder = Flooder::new(rude, host)?;
    let kinds = [
        Kind::Nonsense,
        Kind::LargestFrames,
        Kind::LedgerRequests,
        Kind::ContractsCancelled,
        Kind::SignedProposals,
    ];
    // Before any flood, since one may leave work behind.
    let quiet_ms = median(&mut time_jobs(polite, host, quiet)?);
    let measure = |flood| {
        let (sent, times) = std::thread::scope(|scope| {
            let flooding = scope.spawn(|| flooder.flood(flood, span));
            let times = time_jobs(polite, host, span);
            (flooding.join().expect("it does not panic"), times)
        });
        let (mut times, peak_memory_mib) = (times?, host.process()?.peak_memory()? >> 20);
        let (flooded_ms, slowest_ms) = (median(&mut times), times[times.len() - 1]);
        let ratio = flooded_ms / quiet_ms;
        Ok(Measured { flood, frames_sent: sent?, quiet_ms, flooded_ms, ratio, slowest_ms, peak_memory_mib })
    };
    kinds.into_iter().map(measure).collect()
}

pub(super) fn run(size: Size, screen: Screen) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let federation =
        Federation::create(folder.path(), &[("host".into(), 16), ("polite".into(), 1), ("rude".into(), 1)])?;
    let measured = measure(&federation, size);
    federation.stop()?;
    screen.show(&measured?, |measured| {
        let row = |one: &Measured| {
            let times = [one.quiet_ms, one.flooded_ms, one.slowest_ms].map(|time| format!("{time:.1} ms"));
            let flood = json!(one.flood).as_str().unwrap_or_default().into();
            let rest = [format!("{:.2}", one.ratio), format!("{}M", one.peak_memory_mib)];
            [flood, one.frames_sent.to_string()].into_iter().chain(times).chain(rest).collect()
        };
        let headings =
            ["flood", "frames", "quiet median", "flooded median", "slowest", "ratio", "host's peak memory"];
        table(&headings, measured.iter().map(row))
    })
}
