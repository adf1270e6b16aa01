//! Timing the bytes that come from a partner: those of a probe, and those of a file.

use std::io;
use std::time::{Duration, Instant};

use intertie_core::{SMALLEST_PROBE, command};
use intertie_net::{Stream, read_value, write_value};
use intertie_protocol::{Delivery, Opening, SiteId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::Daemon;
use super::transfer::copy;

const LONGEST_PROBE: Duration = Duration::from_secs(90);

/// Times all but the first quarter of a transfer, in which the connection gathers speed and a shaper spends its burst.
pub(super) struct Stopwatch {
    skips: u64,
    seen: u64,
    since: Option<(Instant, u64)>,
}

impl Stopwatch {
    pub(super) fn new(bytes: u64) -> Self {
        Self { skips: bytes / 4, seen: 0, since: None }
    }

    pub(super) fn see(&mut self, bytes: usize) {
        self.seen += bytes as u64;
        self.since = self.since.or((self.seen >= self.skips).then(|| (Instant::now(), self.seen)));
    }

    /// In bytes a second.
    pub(super) fn bandwidth(&self) -> Option<u64> {
        let (since, before) = self.since.filter(|_| self.seen >= SMALLEST_PROBE)?;
        Some(((self.seen - before) as f64 / since.elapsed().as_secs_f64().max(1e-6)) as u64)
    }
}

impl Daemon {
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
