//! Timing the bytes that come from a partner: those of a probe, and those of a file.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use intertie_core::{Event, SMALLEST_PROBE, Site, command};
use intertie_net::{Stream, read_value, write_value};
use intertie_protocol::{Delivery, Hash, Opening, SiteId};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::time::timeout;

use super::Daemon;
use super::transfer::copy;

const LONGEST_PROBE: Duration = Duration::from_secs(90);

/// Times all but the first quarter of a transfer, in which the connection gathers speed and a shaper spends its burst.
pub(super) struct Stopwatch {
    skips: u64,
    seen: u64,
    since: Option<(Instant, u64)>,
    last: Instant,
}

impl Stopwatch {
    pub(super) fn new(bytes: u64) -> Self {
        Self { skips: bytes / 4, seen: 0, since: None, last: Instant::now() }
    }

    pub(super) fn see(&mut self, bytes: usize) {
        (self.seen, self.last) =
            (self.seen + bytes as u64, if bytes > 0 { Instant::now() } else { self.last });
        self.since = self.since.or((self.seen >= self.skips).then(|| (Instant::now(), self.seen)));
    }

    /// In bytes a second.
    pub(super) fn bandwidth(&self) -> Option<u64> {
        let (since, before) =
            self.since.filter(|(_, before)| self.seen >= SMALLEST_PROBE.max(before + before / 2))?;
        Some(((self.seen - before) as f64 / self.last.duration_since(since).as_secs_f64().max(1e-6)) as u64)
    }
}

/// A stream whose bytes are timed as they are read.
pub(super) struct Timed {
    stream: Stream,
    pub(super) watch: Stopwatch,
}

impl Timed {
    /// About so many `bytes` are to come.
    pub(super) fn new(stream: Stream, bytes: u64) -> Self {
        Self { stream, watch: Stopwatch::new(bytes) }
    }
}

impl AsyncRead for Timed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.watch.see(buffer.filled().len() - before);
        polled
    }
}

impl Daemon {
    /// Takes the speed of a contract's transfer for that of the link. Beside others, or from further on, it says nothing of that.
    pub(super) async fn note_speed(&self, (from, contract): (SiteId, Hash), bandwidth: Option<u64>) {
        let is_direct =
            move |site: &Site| site.entry(contract).is_some_and(|one| one.contract.proposal.hops() == 1);
        if let Some(bandwidth) = bandwidth.filter(|_| self.dispatcher.is_one_transfer())
            && self.engine.query(is_direct).await
        {
            self.engine.event(Event::Transferred(from, bandwidth)).await;
        }
    }

    pub(super) async fn probe(&self, site: SiteId, bytes: u64) -> Option<u64> {
        let probe = async {
            let mut stream = self.net.open(site, intertie_net::Purpose::Follow).await?;
            write_value(&mut stream, &Opening::Probe { bytes }).await?;
            let Delivery::Bytes(given) = read_value(&mut stream).await? else { return Ok(None) };
            let watch = copy(&mut stream.take(given.min(bytes)), &mut tokio::io::sink()).await?;
            io::Result::Ok(watch.bandwidth())
        };
        timeout(LONGEST_PROBE, probe).await.ok()?.ok()?
    }

    /// Two at once would each measure half.
    pub(super) async fn serve_probe(&self, site: SiteId, bytes: u64, mut stream: Stream) -> io::Result<()> {
        let serve = async {
            let _alone = timeout(LONGEST_PROBE / 3, self.probed.lock()).await?;
            let given = self.engine.execute(command::ServeProbe(site, bytes)).await;
            write_value(&mut stream, &given.map_or(Delivery::Missing, Delivery::Bytes)).await?;
            copy(&mut tokio::io::repeat(0).take(given.unwrap_or(0)), &mut stream).await?;
            stream.shutdown().await?;
            // The other end closes once it has them all.
            stream.read(&mut [0]).await.map(drop)
        };
        timeout(LONGEST_PROBE, serve).await?
    }
}
