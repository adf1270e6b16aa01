//! The local backend: runs jobs on the daemon's own machine.

mod launching;
mod link;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use intertie_host::clock::now;
use intertie_protocol::{Ending, Hash, Outcome, Part, Time};
use intertie_runner::order::Order;
use intertie_runner::wrapper::folder::{Claim, Folder};
use intertie_runner::wrapper::{Abilities, Host, Starter, cgroup, folder, probe, view};

use self::launching::Launching;
use super::{contracts_in, on_disk, pause};
use crate::capabilities::Capabilities;

pub(crate) const CAPABILITIES: Capabilities = Capabilities {
    help: Some("The daemon's own machine"),
    cpu_limit_remedy: Some(
        "give the daemon a cgroup of its own, as the package does under systemd 254 or later",
    ),
    ..Capabilities::none("local")
};

pub struct Settings {
    /// The site folder, as an absolute path.
    pub site: PathBuf,
    /// The `intertie` binary.
    pub program: PathBuf,
    /// Further host folders that guests may read, at the same path.
    pub share: Vec<PathBuf>,
    /// How many of this machine's GPUs jobs may use.
    pub gpus: u64,
}

#[derive(Clone)]
pub struct Backend {
    launching: Arc<Launching>,
    host: Arc<Host>,
}

impl Backend {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let Settings { site, program, share, gpus } = settings;
        folder::create_jobs(&site)?;
        let site = site.canonicalize()?;
        for shared in &share {
            view::check_share(shared, &site)?;
        }
        let host = Host {
            site,
            share,
            hidden: vec![],
            gpus,
            cgroups: cgroup::discover()?,
            starter: Starter::Daemon,
        };
        Ok(Self { launching: Arc::new(Launching::new(program)), host: Arc::new(host) })
    }

    pub(super) fn host(&self) -> &Host {
        &self.host
    }

    /// Finds what can be enforced, and tries to reach the site's secrets from inside a sandbox.
    pub async fn probe(&self) -> Abilities {
        let sandbox = match self.launching.probe(&*self.host).await {
            Ok(said) => {
                serde_json::from_slice(&said).unwrap_or_else(|_| Err(self.unusable("it gave no answer")))
            }
            Err(error) => Err(self.unusable(error)),
        };
        probe::abilities(&self.host, sandbox)
    }

    /// Starts the wrapper unless the contract was claimed before, and follows it to its end. Every
    /// call for one contract gives the same outcome, until it is purged.
    pub async fn run(&self, contract: Hash, order: Order, started: impl FnOnce(Time) + Send) -> Outcome {
        let folder = Folder::of(&self.host.site, contract);
        let mut started = Some(started);
        let mut announce = |time| started.take().map_or((), |started| started(time));
        loop {
            // A wrapper reads the clock after it claims, so the clock is read here before the claim.
            let too_late = now() > order.start_by;
            match self.launch(contract, &order).await {
                Ok(()) => break,
                Err(error) if too_late && matches!(folder.is_claimed(), Ok(false)) => {
                    let note = format!("the site could not write the job's claim: {error}");
                    return Outcome::bare(Ending::NotStarted, order.start_by, &note);
                }
                Err(error) => pause(contract, "launch", error).await,
            }
        }
        // From here on nothing is launched, even if the claim vanishes.
        while let Err(error) = link::follow(&folder, &mut announce).await {
            pause(contract, "follow", error).await;
        }
        let outcome = loop {
            let (host, order) = (self.host.clone(), order.clone());
            let settle = move |folder: &Folder| {
                if let (None, Some(Claim::Wrapper { mark, .. })) = (folder.outcome()?, folder.claimant()?) {
                    intertie_runner::wrapper::end_as_user(&host.site, &order, &mark);
                }
                folder.settle()
            };
            match on_disk(&folder, settle).await {
                Ok(outcome) => break outcome,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    break Outcome::bare(Ending::Lost, now(), "the job's folder was removed");
                }
                Err(error) => pause(contract, "settle", error).await,
            }
        };
        outcome.started.map(announce);
        outcome
    }

    /// Cancels a contract, before or while it runs. `run` tells how it ended.
    pub async fn stop(&self, contract: Hash) {
        let folder = Folder::of(&self.host.site, contract);
        self.withdraw(contract).await;
        while let Err(error) = link::cancel(&folder).await {
            pause(contract, "cancel", error).await;
        }
    }

    /// Keeps a contract from starting, unless it has.
    pub(super) async fn withdraw(&self, contract: Hash) {
        let folder = Folder::of(&self.host.site, contract);
        while let Err(error) = on_disk(&folder, |folder| folder.withdraw("cancelled before it started")).await
        {
            pause(contract, "withdraw", error).await;
        }
    }

    /// Where a contract's stdout, stderr or outputs are. An empty one may be absent.
    pub fn file(&self, contract: Hash, part: Part) -> PathBuf {
        Folder::of(&self.host.site, contract).file(part)
    }

    /// Removes all of a finished contract, its claim included. One that still runs is left alone.
    pub async fn purge(&self, contract: Hash) {
        if let Err(error) = on_disk(&Folder::of(&self.host.site, contract), Folder::purge).await {
            tracing::warn!(?contract, %error, "cannot remove a job's folder");
        }
    }

    /// The contracts that have a folder.
    pub fn contracts(&self) -> io::Result<Vec<Hash>> {
        contracts_in(&folder::jobs(&self.host.site))
    }

    /// Sees to it that the contract is claimed: by an earlier wrapper, a new one, or else withdrawn.
    async fn launch(&self, contract: Hash, order: &Order) -> io::Result<()> {
        let folder = Folder::of(&self.host.site, contract);
        if on_disk(&folder, |folder| folder.create().and_then(|()| folder.is_claimed())).await? {
            return Ok(());
        }
        let said = self.launching.wrap(&(&*self.host, contract, order)).await;
        let complaint = said.unwrap_or_else(|error| error.to_string());
        let complaint = if complaint.is_empty() { "it ended without a word" } else { &complaint };
        let note = format!("the site could not start its job wrapper: {complaint}");
        on_disk(&folder, move |folder| folder.withdraw(&note)).await
    }

    fn unusable(&self, why: impl std::fmt::Display) -> String {
        format!(
            "cannot run {} as a probe: {why}; it must be the intertie binary",
            self.launching.program.display()
        )
    }
}
