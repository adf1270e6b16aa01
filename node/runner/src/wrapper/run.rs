//! The wrapper: one process per job, which outlives the daemon. It claims, prepares and records.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use intertie_protocol::{Amount, Bundle, Ending, Extra, Hash, Member, Outcome, Part, Size};
use rustix::process::{Pid, geteuid, getpid, set_child_subreaper};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::capture::Capture;
use super::cgroup::{self, Cgroups};
use super::folder::{self, Folder};
use super::followers::Followers;
use super::gateway::Gateway;
use super::gpus::Gpus;
use super::inputs::{Sources, TreeSource};
use super::layers::{Access, Lower};
use super::sandbox::Sandbox;
use super::space::Space;
use super::supervisor::{Places, Program, Supervisor, TOO_LATE};
use super::view::{self, Extras};
use super::watch::Watch;
use super::{
    Host, Starter, channel, chirp, environment, home, looks, modules, now, opaque, places, process, removal,
    stdin, tree,
};
use crate::journal::SMALLEST_LIMIT;
use crate::mandate::Mandate;
use crate::order::Order;

/// An open file, with what kind of source it is.
type Handed = (fn(File) -> TreeSource, File);

struct Wrapper<'a> {
    host: Host,
    order: Order,
    /// A random name for this run, by which its processes and cgroups can be found.
    mark: &'a str,
    folder: Folder,
    cgroups: Cgroups,
}

pub(crate) fn for_daemon(mark: &str) -> Result<()> {
    process::detach()?;
    let (host, contract, order): (Host, Hash, Order) = serde_json::from_reader(io::stdin().lock())?;
    order.clock.iter().for_each(intertie_host::clock::Anchor::adopt);
    let (folder, cgroups) = (Folder::of(&host.site, contract), Cgroups::plan(&host.cgroups, mark));
    let Some(listener) = folder.claim(mark, &cgroups).context("cannot claim the contract")? else {
        return Ok(());
    };
    let followers = Followers::new(listener)?;
    process::hang_up()?;
    Wrapper { host, order, mark, folder, cgroups }.finish(followers).map(drop)
}

/// Runs the wrapper under a batch system, which holds the job's processes and cancels the job with SIGTERM.
pub(crate) fn for_batch_system() -> Result<()> {
    process::shed()?;
    let (followers, is_told_to_end) = (Followers::of_signals()?, Arc::new(AtomicBool::new(false)));
    signal_hook::flag::register(libc::SIGTERM, is_told_to_end.clone())?;
    let path = env::current_dir()?;
    let (folder, mark) = (Folder::at(path.clone()), hex::encode(intertie_host::random::<16>()));
    let (host, order): (Host, Order) =
        serde_json::from_slice(&fs::read(folder::ORDER).context("cannot read the order")?)?;
    order.clock.iter().for_each(intertie_host::clock::Anchor::adopt);
    // The wait comes before the claim, so that the daemon can still withdraw the contract.
    std::thread::sleep((order.not_before - now()).into());
    if folder.claim_alone().context("cannot claim the contract")? {
        let (cgroups, starter) = (Cgroups::plan(&[], &mark), host.starter);
        let ending = Wrapper { host, order, mark: &mark, folder, cgroups }.finish(followers)?;
        if starter == Starter::Condor && is_told_to_end.load(Ordering::Relaxed) {
            // HTCondor brings back no file of a job that it removes or evicts.
            env::set_current_dir(path)?;
            let left = [folder::name_of(Part::Outputs), folder::OUTCOME].map(Path::new);
            left.into_iter().filter(|file| file.exists()).try_for_each(chirp::send_home)?;
        }
        // The wrapper exits with the job's status, so that the batch system's own accounts show a failure.
        match ending {
            Ending::Exited(status) => std::process::exit(status.into()),
            _ => std::process::exit(1),
        }
    }
    Ok(())
}

/// Makes the folders that a job may write in.
pub(super) fn create_scratch(scratch: &Path) -> io::Result<()> {
    view::WRITABLE_FOLDERS.into_iter().try_for_each(|name| folder::create_private(&scratch.join(name)))
}

/// Refuses a bundle that cannot run as one.
fn check_bundle(order: &Order, bundle: &Bundle) -> Result<()> {
    let is_home_bound = order.personal.is_some_and(|user| user.is_home_bound);
    ensure!(
        !is_home_bound && !order.has_stdin(),
        "a bundle must be portable, and can have no standard input"
    );
    ensure!(
        (1..=Bundle::MOST_MEMBERS).contains(&bundle.members.len()),
        "a bundle has too few or too many members"
    );
    ensure!(
        order.output_limit >= SMALLEST_LIMIT,
        "a bundle needs an output limit of {}",
        Size(SMALLEST_LIMIT)
    );
    Ok(())
}

impl Wrapper<'_> {
    fn finish(self, mut followers: Followers) -> Result<Ending> {
        let _ = rustix::thread::set_name(c"intertie-wrap");
        let outcome = self.run(&mut followers).unwrap_or_else(|error| {
            tree::end_descendants();
            Outcome::bare(Ending::NotStarted, now(), &format!("{error:#}"))
        });
        self.cgroups.remove();
        if self.order.personal.is_some() {
            // Once the daemon has seen the outcome it removes the folder, and it may have no right to this part.
            let _ = removal::remove(&self.folder.scratch());
        }
        let recorded = self.folder.record(&outcome);
        let _ = removal::remove(&self.folder.scratch());
        // If the job filled the disk, there is room now.
        recorded.or_else(|_| self.folder.record(&outcome))?;
        Ok(outcome.ending)
    }

    /// Prepares the job and runs it. It can fail only before the supervisor is told to start the command.
    fn run(&self, followers: &mut Followers) -> Result<Outcome> {
        let Self { host, order, folder, cgroups, .. } = self;
        ensure!(now() <= order.start_by, TOO_LATE);
        order.bundle().map_or(Ok(()), |bundle| check_bundle(order, bundle))?;
        let own_places = Extra::places(&order.extras);
        ensure!(
            own_places.is_none() || Extra::image(&order.extras).is_some() && order.submit_folder().is_none(),
            "a job with places must have an image, and no submit folder"
        );
        let inputs = order.inputs.as_ref().map(File::open).transpose();
        let inputs = inputs.context("the site could not open the inputs")?;
        let (scratch, archive) = (folder.scratch(), inputs.as_ref().map(File::metadata).transpose()?);
        // A home-bound job writes where its user may, and under that user's quotas.
        let is_home_bound = order.personal.is_some_and(|user| user.is_home_bound);
        let tree_size = order.input_tree.as_ref().map_or(0, |inputs| inputs.tree.blob.size);
        let plan =
            || Space::plan(order, host.starter, &scratch, archive.map_or(0, |about| about.len()) + tree_size);
        let space = (!is_home_bound).then(plan).transpose().context("the site has no room for the job")?;
        // If the supervisor is killed, the job's processes fall to the wrapper.
        set_child_subreaper(Some(getpid()))?;
        let gpus = Gpus::take(host, order.amount.gpus, order.sandbox)?;
        let shared = order.cluster.as_ref().and_then(|cluster| cluster.scratch.clone());
        if let Some(netns) = order.cluster.as_ref().and_then(|cluster| cluster.netns.as_ref()) {
            let enter = || {
                Ok::<_, io::Error>(move_into_link_name_space(
                    File::open(netns)?.as_fd(),
                    Some(LinkNameSpaceType::Network),
                )?)
            };
            enter().context("the site could not enter the cluster's network")?;
        }
        create_scratch(&scratch).context("the site could not make a working folder")?;
        let trees = super::trees::find(order, &scratch)
            .context("the site could not show the job's --with or --image")?;
        let access = self.reach_input_tree(&scratch).context("the site could not open the inputs")?;
        ensure!(
            order.modules.is_some() || Extra::modules(&order.extras).is_none(),
            "the site no longer shares the job's modules"
        );
        let modules = order.modules.as_ref().map(|system| modules::prepare(system, &scratch, order.sandbox));
        let modules =
            modules.transpose().context("the site could not give the job its modules")?.unwrap_or_default();
        let pinned = order.is_virtual.then(|| opaque::pin(order.amount.cpus)).transpose();
        let pinned = pinned.context("the site could not pin the job to its CPUs")?;
        let (capture, pipes) = Capture::new(folder, order, host.starter == Starter::Condor)?;
        let stdin = order
            .has_stdin()
            .then(|| stdin::feed(folder, host.starter, &pipes.stderr, order.has_terminal()))
            .transpose()?;
        let (to_supervisor, channel) = channel::pair()?;
        // Files in memory do not count against the job's own memory.
        let in_memory = space.and_then(|space| space.in_memory);
        let memory = cgroup::memory_limit(order.amount).map(|own| own.saturating_add(in_memory.unwrap_or(0)));
        let doors = cgroups.create(Amount { memory: memory.unwrap_or(0), ..order.amount })?;
        let takes_looks = !is_home_bound && order.bundle().is_none() && host.starter != Starter::Condor;
        let (porter, looker) = takes_looks.then(looks::pair).transpose()?.unzip();
        let is_in_memory = in_memory.is_some();
        let supervisor = Supervisor { order, channel, pipes, stdin, cgroups: doors, is_in_memory, looker };
        // The order may replace the defaults, but not its GPUs or its mark.
        let own = gpus.variables(host, order.sandbox).into_iter().chain([(tree::MARK, self.mark.into())]);
        let mut own: Vec<(String, String)> = own.map(|(name, value)| (name.into(), value)).collect();
        let seen =
            shared.as_ref().map(|folder| if order.sandbox { Path::new(view::SCRATCH) } else { folder });
        own.extend(seen.map(|folder| ("INTERTIE_SCRATCH".into(), folder.display().to_string())));
        own.extend(modules.variables);
        if let Some(user) = order.personal.filter(|user| user.is_home_bound) {
            let supervisor = self.start_at_home(supervisor, user.uid, inputs, own)?;
            let end_others = || home::end_as_user(&host.site, order, self.mark);
            return Ok(Watch::new(order, folder, cgroups, supervisor, to_supervisor, capture, host.starter)
                .run(followers, end_others));
        }

        let (work, tmp, tools): (PathBuf, _, _) = match order.sandbox {
            true => {
                let work = order
                    .submit_folder()
                    .map_or(own_places.map_or(view::WORK, |_| places::MIRROR), |folder| &folder.path);
                (work.into(), view::TMP.into(), Some(view::TOOLS.into()))
            }
            false => (scratch.join("work"), scratch.join("tmp"), self.link_tools(&scratch)?),
        };
        // What programs keep in the home folder is no result, so that is not the working folder.
        let home = order.submit_folder().and_then(|folder| match order.sandbox {
            true => folder.home.as_ref().map(PathBuf::from),
            false => Some(scratch.join("home")),
        });
        let places = Places { work, tmp, home };
        let program = |member: Option<&Member>| {
            let Places { work, tmp, home } = &places;
            let mut environment =
                environment::of(order, member, work, tmp, home.as_deref(), tools.as_deref());
            environment.extend(own.iter().map(|(name, value)| (name.into(), value.into())));
            let words = member.and_then(|member| member.command.as_ref()).unwrap_or(&order.command);
            let (words, environment) =
                (words.iter().map(Into::into).collect(), environment.into_iter().collect());
            Program { words, environment, streams: Default::default() }
        };
        let (own_tree, input_tree) = access;
        let files = own_tree.iter().map(|(_, file)| file).chain(&inputs);
        let keep = [supervisor.descriptors(), files.map(File::as_raw_fd).collect()].concat();
        let supervise = |supervisor: Supervisor, confined: Result<Option<TreeSource>>| {
            let (shown, confined) = confined.map_or_else(|error| (None, Err(error)), |shown| (shown, Ok(())));
            let tree = shown.or(own_tree.map(|(kind, file)| kind(file))).map(|tree| (tree, tree_size));
            supervisor.run(confined, &places, &Sources { tree, archive: inputs }, program)
        };
        // A job outside a sandbox has the machine's network anyway.
        let closed = order.outbound.clone().filter(|_| order.sandbox && !order.shares_network());
        let (outbound, to_sandbox) = closed.as_ref().map(|_| UnixStream::pair()).transpose()?.unzip();
        let supervisor = if order.sandbox {
            let confine = || {
                let described =
                    pinned.as_ref().map(|(cpus, _)| opaque::describe(&scratch, *cpus, order.amount));
                let extras = Extras {
                    gpus: gpus.devices(),
                    // MPI libraries look for the machine's memory nodes, which a virtual job must not see.
                    folders: gpus
                        .folders()
                        .into_iter()
                        .chain((!order.is_virtual).then(|| "/sys/devices/system/node".into()))
                        .chain(modules.folders)
                        .collect(),
                    files: described.transpose()?.into_iter().flatten().chain(modules.files).collect(),
                    scratch: shared,
                    has_network: order.shares_network(),
                    cluster: order.cluster.as_ref().map(|cluster| cluster.number),
                    submit_folder: order.submit_folder().cloned(),
                    places: own_places.cloned(),
                    space,
                    trees,
                    input_tree,
                    outbound: outbound.map(|socket| Rc::new(socket.into())),
                };
                let sandbox = Sandbox::new(host, &scratch, order.amount, &extras, order.run_as)?;
                sandbox.hand_over(&supervisor.pipes.stdout)?;
                sandbox.hand_over(&supervisor.pipes.stderr)?;
                supervisor.stdin.iter().try_for_each(|pipe| sandbox.hand_over(pipe))?;
                sandbox.fork(&keep, |confined| supervise(supervisor, confined))
            };
            confine().context("the site could not build a sandbox")?
        } else {
            process::fork(0, &keep, || supervise(supervisor, Ok(None)))
                .context("the site could not start a process")?
        };
        let gateway = to_sandbox.zip(closed).map(|(socket, closed)| Gateway::start(socket.into(), closed));
        let gateway = gateway.transpose().context("the site could not give the job its outbound network")?;
        let mut watch = Watch::new(order, folder, cgroups, supervisor, to_supervisor, capture, host.starter);
        watch.porter = porter;
        space
            .map(|space| watch.measure(space))
            .transpose()
            .context("the site could not watch the job's files")?;
        let outcome = match order.bundle() {
            Some(bundle) => watch.run_bundle(bundle, followers),
            None => watch.run(followers, || ()),
        };
        Ok(gateway.into_iter().fold(outcome, |outcome, gateway| gateway.finish(outcome)))
    }

    /// Gives the job's tree of inputs as a file that its supervisor is handed, or as a folder that its sandbox takes.
    fn reach_input_tree(&self, scratch: &Path) -> Result<(Option<Handed>, Option<Lower>)> {
        let Self { host, order, .. } = self;
        let Some(inputs) = &order.input_tree else { return Ok((None, None)) };
        if !order.sandbox {
            let file = File::open(&inputs.tree.path)?;
            let kind = if file.metadata()?.is_dir() { TreeSource::Folder } else { TreeSource::Packed };
            return Ok((Some((kind, file)), None));
        }
        let guest = Sandbox::guest_id(order.cluster.as_ref().map(|cluster| cluster.number), order.run_as);
        let unpacks = host.starter == Starter::Condor && inputs.is_shared && order.bundle().is_some();
        Ok(match Access::find(inputs, scratch, guest, unpacks)? {
            Access::Packed(archive) => (Some((TreeSource::Packed, archive)), None),
            Access::Mounted(lower) => (None, Some(lower)),
        })
    }

    /// Starts the supervisor of a home-bound job. A batch system has started the wrapper itself as the user.
    fn start_at_home(
        &self,
        supervisor: Supervisor,
        uid: u32,
        mandate: Option<File>,
        own: Vec<(String, String)>,
    ) -> Result<Pid> {
        let Self { host, order, .. } = self;
        if host.starter == Starter::Daemon && geteuid().as_raw() != uid {
            return home::start_as_user(host, uid, supervisor, own)
                .context("the site could not act as the job's user");
        }
        let (mandate, _) = Mandate::read(&mandate.context("the job has no mandate")?)?;
        let body = |supervisor: Supervisor| {
            supervisor.run_at_home(|| home::program(order, &mandate, host.starter, own))
        };
        process::fork(0, &supervisor.descriptors(), || body(supervisor))
            .context("the site could not start a process")
    }

    /// Makes the folder of the stand-ins. Returns `None` under Slurm, whose own `srun` serves a job outside a sandbox.
    fn link_tools(&self, scratch: &Path) -> io::Result<Option<PathBuf>> {
        let program = PathBuf::from(format!("/proc/{}/exe", std::process::id()));
        (self.host.starter != Starter::Slurm).then(|| super::link_stand_ins(scratch, &program)).transpose()
    }
}
