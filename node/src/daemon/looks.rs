//! Carries a question about a running job's folder to the job's wrapper, through the sites on the way.

use std::io::{self, Read};
use std::time::Duration;

use intertie_core::Source;
use intertie_net::{Purpose, Stream, read_larger_value, write_value};
use intertie_protocol::{Hash, Look, Opening, Part, Sight, SiteId, codec};
use intertie_runner::wrapper::looks::{LARGEST, Tag};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::Daemon;
use super::transfer::STALL;

const WRAPPER_ANSWERS_WITHIN: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_millis(5);

impl Daemon {
    /// Asks the site that has granted the contract, which may be this one.
    pub(crate) async fn look(&self, provider: SiteId, contract: Hash, look: Look) -> io::Result<Sight> {
        if provider == self.net.id() {
            return Ok(self.look_here(contract, look).await);
        }
        let ask = async {
            let mut stream = self.net.open(provider, Purpose::Follow).await?;
            write_value(&mut stream, &Opening::Look { contract, look }).await?;
            read_larger_value(&mut stream, Sight::LARGEST).await
        };
        timeout(STALL, ask).await?
    }

    /// Whoever may fetch a job's output may look into its folder.
    pub(super) async fn serve_look(
        &self,
        (site, contract): (SiteId, Hash),
        look: Look,
        mut stream: Stream,
    ) -> io::Result<()> {
        let sight = match self.engine.query(move |own| own.file_for(site, contract, Part::Stdout)).await {
            Some(Source::Backend) => self.look_here(contract, look).await,
            Some(Source::Onward(next, further)) => self.look(next, further, look).await?,
            _ => Sight::Refused("the job does not run".into()),
        };
        timeout(STALL, async { write_value(&mut stream, &sight).await.and(stream.shutdown().await) }).await?
    }

    async fn look_here(&self, contract: Hash, look: Look) -> Sight {
        let kind = self.loaded().config.backend.kind();
        if kind.transfers_files {
            return Sight::Refused(format!(
                "the job runs under {}, which shows no running job's folder",
                kind.name()
            ));
        }
        let ask = async {
            let _only_asker = self.files.exclusive(&self.backend.file(contract, Part::Stdin)).await;
            let tag: Tag = intertie_host::random();
            self.backend.ask(contract, &codec::encode(&(tag, look))).ok()?;
            loop {
                sleep(LOOK_EVERY).await;
                let mut bytes = Vec::new();
                self.backend
                    .answer(contract)
                    .and_then(|file| file.take(LARGEST as u64).read_to_end(&mut bytes))
                    .ok();
                if let Some(answer) = bytes.strip_prefix(&tag) {
                    return codec::decode(answer).ok();
                }
            }
        };
        let sight = timeout(WRAPPER_ANSWERS_WITHIN, ask).await.ok().flatten();
        sight.unwrap_or_else(|| {
            Sight::Refused("the job's node has not answered; the job may have just ended".into())
        })
    }
}
