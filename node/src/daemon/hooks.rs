//! Running a cluster's set-up and teardown hooks.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use intertie_core::{Cluster, HostedReservation};
use intertie_host::clock::now;
use intertie_host::files::{make_private, sync};
use intertie_protocol::{Hash, Time};
use intertie_runner::wrapper::tree;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::Daemon;

const BEGUN: &str = "begun";
/// Holds the machine's boot id, since no namespace outlasts a boot.
const READY: &str = "ready";
const LOG: &str = "log";

/// Of its namespace and its scratch folder.
pub(crate) fn cluster_name(reservation: Hash) -> String {
    format!("intertie-{}", hex::encode(&reservation.0[..10]))
}

/// What hooks and jobs alike are told.
pub(super) fn variables(reservation: Hash, cluster: &Cluster) -> Vec<(String, String)> {
    let mut all = vec![
        ("INTERTIE_CLUSTER".into(), cluster_name(reservation)),
        ("INTERTIE_PROFILE".into(), cluster.profile.to_string()),
    ];
    for one in &cluster.assigned {
        let name =
            format!("INTERTIE_RESOURCE_{}", one.claim.resource).to_uppercase().replace(['-', '.'], "_");
        all.extend(one.prefix.map(|prefix| (format!("{name}_PREFIX"), prefix.to_string())));
        all.push((
            name,
            if one.values.is_empty() { one.claim.count.to_string() } else { one.values.join(" ") },
        ));
    }
    all
}

struct Run<'a> {
    daemon: &'a Daemon,
    reservation: &'a HostedReservation,
    cluster: &'a Cluster,
    folder: PathBuf,
}

impl Daemon {
    pub(super) async fn set_up(&self, reservation: &HostedReservation) -> Result<()> {
        let run = Run::of(self, reservation)?;
        let _alone = self.files.exclusive(&run.folder).await;
        let boot =
            fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
        if let Ok(built) = fs::read_to_string(run.folder.join(READY)) {
            ensure!(
                built == boot || !run.cluster.hooks.netns,
                "its network is gone, as the machine has restarted"
            );
            return Ok(());
        }
        ensure!(!run.folder.join(BEGUN).exists(), "the daemon was stopped in the middle of it");
        run.note(BEGUN, "")?;
        for hook in &run.cluster.hooks.setup {
            run.hook(hook, "setup", run.cluster.setup.end).await?;
        }
        run.note(READY, &boot)
    }

    /// Every hook is tried, whatever becomes of those before it.
    pub(super) async fn tear_down(&self, reservation: &HostedReservation) -> Result<()> {
        let run = Run::of(self, reservation)?;
        let _alone = self.files.exclusive(&run.folder).await;
        // What a finished set-up has left running is for the hooks to stop.
        let unfinished = (!run.folder.join(READY).exists()).then_some("setup");
        for phase in unfinished.into_iter().chain(["teardown"]) {
            run.end_processes(phase).await;
        }
        let (mut deadline, mut result) = (Time(0), Ok(()));
        for (index, hook) in run.cluster.hooks.teardown.iter().enumerate() {
            // After a failure the nodes are held back, so nobody waits for them.
            if index == 0 || result.is_err() {
                deadline = now() + run.cluster.teardown;
            }
            result = result.and(run.hook(hook, "teardown", deadline).await);
        }
        result.map(|()| drop(fs::remove_dir_all(&run.folder)))
    }
}

impl<'a> Run<'a> {
    fn of(daemon: &'a Daemon, reservation: &'a HostedReservation) -> Result<Self> {
        let folder = daemon.folder.path().canonicalize()?.join("clusters").join(cluster_name(reservation.id));
        Ok(Self {
            daemon,
            reservation,
            cluster: reservation.cluster.as_ref().context("it has no profile")?,
            folder,
        })
    }

    fn note(&self, name: &str, content: &str) -> Result<()> {
        make_private(&self.folder)?;
        fs::write(self.folder.join(name), content)?;
        Ok(self.folder.join(name).ancestors().take(4).try_for_each(sync)?)
    }

    fn mark(&self, phase: &str) -> String {
        format!("{}-{phase}", self.reservation.id)
    }

    async fn end_processes(&self, phase: &str) {
        let mark = self.mark(phase);
        tokio::task::spawn_blocking(move || tree::end_marked(&mark)).await.ok();
    }

    async fn data(&self, phase: &str) -> serde_json::Value {
        let (proposal, nodes) = (self.reservation.proposal.clone(), self.reservation.slot.nodes.clone());
        let (home, pool) = (proposal.path[0], proposal.pool.clone());
        let look_up = move |site: &intertie_core::Site| {
            let hosts = site.config().hosts.get(&pool).into_iter();
            let hosts =
                hosts.flat_map(|hosts| nodes.iter().filter_map(|node| hosts.get(*node as usize).cloned()));
            (site.name_of(home), hosts.collect::<Vec<_>>())
        };
        let (home_name, hosts) = self.daemon.engine.query(look_up).await;
        let resource = |one: &intertie_core::Assigned| {
            (
                one.claim.resource.to_string(),
                json!({ "count": one.claim.count, "values": one.values, "prefix": one.prefix }),
            )
        };
        json!({
            "phase": phase,
            "cluster": cluster_name(self.reservation.id),
            "profile": self.cluster.profile,
            "contract": proposal.id().to_string(),
            "home": home_name,
            "home_id": home.to_string(),
            "user": proposal.user,
            "group": proposal.group,
            "pool": proposal.pool,
            "nodes": proposal.shape.nodes,
            "hosts": hosts,
            "cpus": proposal.shape.total().cpus,
            "start": proposal.not_before.to_string(),
            "end": self.reservation.end().to_string(),
            "resources": self.cluster.assigned.iter().map(resource).collect::<serde_json::Map<_, _>>(),
        })
    }

    /// The holder is told which hook has failed, and only the admin what it has printed.
    async fn hook(&self, line: &[String], phase: &str, deadline: Time) -> Result<()> {
        let (site, program) = (self.daemon.folder.path().canonicalize()?, Path::new(&line[0]));
        let name = program.file_name().unwrap_or_default().display();
        make_private(&self.folder)?;
        let log = File::options().create(true).append(true).open(self.folder.join(LOG))?;
        let mut command =
            Command::new(if line[0].contains('/') { site.join(program) } else { program.into() });
        command
            .args(&line[1..])
            .current_dir(&site)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(variables(self.reservation.id, self.cluster)).env(tree::MARK, self.mark(phase));
        let scratch =
            self.cluster.hooks.scratch.as_ref().map(|all| all.join(cluster_name(self.reservation.id)));
        command.envs(scratch.map(|folder| ("INTERTIE_SCRATCH", folder)));
        command
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .kill_on_drop(true);
        let data = self.data(phase).await.to_string() + "\n";
        ensure!(now() < deadline, "no time was left for the hook {name}");
        let mut child = command.spawn().with_context(|| format!("cannot run the hook {name}"))?;
        let stdin = child.stdin.take();
        let ended = async {
            // A hook need not read it.
            stdin.context("it is piped")?.write_all(data.as_bytes()).await.ok();
            anyhow::Ok(child.wait().await?)
        };
        let failure = match tokio::time::timeout((deadline - now()).into(), ended).await {
            Ok(status) => status.map(|status| (!status.success()).then(|| format!("ended with {status}")))?,
            Err(_) => {
                self.end_processes(phase).await;
                Some("was not done within its time".into())
            }
        };
        let Some(failure) = failure else { return Ok(()) };
        // The cluster's own folder goes with its teardown.
        let kept = self.folder.with_file_name(format!("{}.failed-{phase}.log", self.cluster.profile));
        fs::copy(self.folder.join(LOG), &kept).ok();
        tracing::warn!("the {phase} hook {name} {failure}; see {}", kept.display());
        anyhow::bail!("the hook {name} {failure}")
    }
}
