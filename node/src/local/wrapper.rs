//! The wrapper: one process per job, which outlives the daemon. It claims, prepares and records.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use intertie_protocol::{Ending, Hash, Outcome};
use rustix::process::{getpid, set_child_subreaper};

use super::capture::Capture;
use super::cgroup::Cgroups;
use super::folder::{self, Folder};
use super::followers::Followers;
use super::gpus::Gpus;
use super::keeper::{CANNOT_RUN, Keeper, TOO_LATE};
use super::sandbox::Sandbox;
use super::watch::Watch;
use super::{Host, Order, channel, now, process, removal, tree, view};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

struct Wrapper<'a> {
    host: Host,
    order: Order,
    /// A random name for this run, by which its processes and cgroups can be found.
    mark: &'a str,
    folder: Folder,
    cgroups: Cgroups,
}

pub(super) fn main(mark: &str) -> Result<()> {
    process::detach()?;
    let _ = rustix::thread::set_name(c"intertie-wrap");
    let (host, contract, order): (Host, Hash, Order) = serde_json::from_reader(io::stdin().lock())?;
    let (folder, cgroups) = (Folder::of(&host.site, contract), Cgroups::plan(&host.cgroups, mark));
    let Some(listener) = folder.claim(mark, &cgroups).context("cannot claim the contract")? else {
        return Ok(());
    };
    let mut followers = Followers::new(listener)?;
    process::hang_up()?;

    let wrapper = Wrapper { host, order, mark, folder, cgroups };
    let outcome = wrapper.run(&mut followers).unwrap_or_else(|error| {
        tree::end_descendants();
        Outcome::bare(Ending::NotStarted, now(), &format!("{error:#}"))
    });
    wrapper.cgroups.remove();
    let recorded = wrapper.folder.record(&outcome);
    let _ = removal::remove(&wrapper.folder.scratch());
    // If the job filled the disk, there is room now.
    Ok(recorded.or_else(|_| wrapper.folder.record(&outcome))?)
}

/// Makes the two folders that a job may write in.
pub(super) fn create_scratch(scratch: &Path) -> io::Result<()> {
    ["work", "tmp"].into_iter().try_for_each(|name| folder::create_private(&scratch.join(name)))
}

impl Wrapper<'_> {
    /// Fails only before the keeper is told to start the command.
    fn run(&self, followers: &mut Followers) -> Result<Outcome> {
        let Self { host, order, folder, cgroups, .. } = self;
        ensure!(now() <= order.start_by, TOO_LATE);
        let inputs = match order.inputs.as_ref().map(File::open).transpose() {
            Ok(inputs) => inputs,
            Err(error) => {
                return Ok(Outcome::bare(CANNOT_RUN, now(), &format!("cannot unpack the inputs: {error}")));
            }
        };
        // If the keeper is killed, the job's processes fall to the wrapper.
        set_child_subreaper(Some(getpid()))?;
        let gpus = Gpus::take(host, order.amount.gpus)?;
        let scratch = folder.scratch();
        create_scratch(&scratch).context("the site could not make a working folder")?;
        let (work, tmp) = match order.sandbox {
            true => (view::WORK.into(), view::TMP.into()),
            false => (scratch.join("work"), scratch.join("tmp")),
        };
        let (capture, pipes) = Capture::new(folder, order.output_limit)?;
        let (to_keeper, channel) = channel::pair()?;
        let environment = self.environment(&work, &tmp, &gpus);
        let keeper = Keeper {
            order,
            channel,
            pipes,
            inputs,
            cgroups: cgroups.create(order.amount)?,
            work,
            environment,
        };
        let keep = keeper.descriptors();
        let keeper = if order.sandbox {
            Sandbox::new(host, &scratch, order.amount, &gpus.devices(), order.account)
                .and_then(|sandbox| {
                    sandbox.hand_over(&keeper.pipes.stdout)?;
                    sandbox.hand_over(&keeper.pipes.stderr)?;
                    sandbox.fork(&keep, |confined| keeper.run(confined))
                })
                .context("the site could not build a sandbox")?
        } else {
            process::fork(0, &keep, || keeper.run(Ok(()))).context("the site could not start a process")?
        };
        Ok(Watch::new(order, folder, cgroups, keeper, to_keeper, capture).run(followers))
    }

    /// Later entries win: the order may replace the defaults, but not its GPUs or its mark.
    fn environment(&self, work: &Path, tmp: &Path, gpus: &Gpus) -> Vec<(OsString, OsString)> {
        let mut all = vec![("PATH".into(), DEFAULT_PATH.into()), ("HOME".into(), work.into())];
        all.extend([("PWD".into(), work.into()), ("TMPDIR".into(), tmp.into())]);
        if self.order.sandbox {
            all.push(("USER".into(), "nobody".into()));
        } else {
            // The daemon passed on only what a job should have.
            all.extend(env::vars_os());
        }
        all.extend(self.order.env.iter().map(|(name, value)| (name.into(), value.into())));
        if self.host.gpus > 0 {
            all.extend(gpus.variables(self.order.sandbox).map(|(name, value)| (name.into(), value.into())));
        }
        all.push((tree::MARK.into(), self.mark.into()));
        all
    }
}
