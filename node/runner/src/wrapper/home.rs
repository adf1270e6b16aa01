//! A home-bound job that Slurm does not run by itself. It gets what `sbatch` would have given it: its user's rights,
//! folder, environment and limits, and the files that its directives name for its streams.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use intertie_host::shebang::lacks_interpreter;
use rustix::fs::Mode;
use rustix::process::Pid;
use tempfile::TempDir;
use uzers::os::unix::UserExt;

use super::capture::Pipes;
use super::supervisor::{Program, Supervisor};
use super::{Host, Starter, environment};
use crate::deputy;
use crate::deputy::{Absent, Errand, Proxy};
use crate::mandate::{HomeJob, Mandate, Printing};
use crate::order::Order;

/// A job that has its user's rights takes only those of the site's variables whose names start like this.
const SITES_VARIABLES: [&str; 3] = ["INTERTIE_", "CUDA_", "ROCR_"];

/// Has the supervisor's work done by a process with the user's rights, and gives that process.
pub(super) fn start_as_user(
    host: &Host,
    uid: u32,
    supervisor: Supervisor,
    variables: Vec<(String, String)>,
) -> Result<Pid> {
    let Supervisor { order, channel, pipes, stdin, cgroups, .. } = supervisor;
    let stdin = stdin.map_or_else(|| File::open("/dev/null").map(OwnedFd::from), |pipe| Ok(pipe.into()))?;
    let streams = [stdin.as_fd(), pipes.stdout.as_fd(), pipes.stderr.as_fd()];
    for pipe in streams {
        // Opening /dev/stdout checks the permissions of the pipe behind it. It fails for /dev/null, which needs none.
        let is_pipe = rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(pipe)?.st_mode).is_fifo();
        is_pipe.then(|| rustix::fs::fchmod(pipe, Mode::from_raw_mode(0o666))).transpose()?;
    }
    let mut files = [&[channel.as_fd(), pipes.outputs.as_fd()][..], &streams].concat();
    // Only a process that root has started is in a place from which it can enter the job's cgroups.
    files.extend(cgroups.iter().filter(|_| deputy::is_direct(uid)).map(AsFd::as_fd));
    let proxy = Proxy { site: host.site.clone(), uid, mandate: order.inputs.clone() };
    let (answer, _) = proxy.begin(&Errand::Supervise { order: order.clone().into(), variables }, &files)?;
    Pid::from_raw(answer?).context("the keeper has no process")
}

/// Kills what is left of a job whose supervisor is gone, if only the deputy can. It waits for a deputy that is down, since
/// the job must not count as over while it runs.
pub fn end_as_user(site: &Path, order: &Order, mark: &str) {
    let Some(user) = order.personal.filter(|user| user.is_home_bound && !deputy::is_direct(user.uid)) else {
        return;
    };
    let proxy = Proxy { site: site.into(), uid: user.uid, mandate: order.inputs.clone() };
    while proxy.call::<()>(&Errand::End(mark.into()), &[]).is_err_and(|error| error.is::<Absent>()) {
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

/// The other end of [`start_as_user`], which has become the user by now.
pub(crate) fn supervise_for_user(
    order: &Order,
    mandate: Mandate,
    variables: Vec<(String, String)>,
    files: Vec<File>,
) -> Result<()> {
    let mut files = files.into_iter();
    let mut next = || files.next().map(OwnedFd::from).context("a file is missing");
    let (channel, outputs, stdin) = (next()?.into(), next()?.into(), Some(next()?.into()));
    let pipes = Pipes { outputs, stdout: next()?.into(), stderr: next()?.into() };
    let supervisor = Supervisor {
        order,
        channel,
        pipes,
        stdin,
        cgroups: files.collect(),
        is_in_memory: false,
        looker: None,
    };
    supervisor.run_at_home(|| program(order, &mandate, Starter::Daemon, variables));
    Ok(())
}

/// Prepares the job in this process. The folder that it gives holds the script, and must outlast the job.
pub(super) fn program(
    order: &Order,
    mandate: &Mandate,
    starter: Starter,
    from_site: Vec<(String, String)>,
) -> Result<(Program, TempDir)> {
    let home = mandate.home.as_ref().context("the job is not home-bound")?;
    let position = mandate.position(order.personal.and_then(|personal| personal.number))?;
    let (folder, hint) =
        (mandate.working_folder(), "a job that needs no shared files can be made --portable");
    let uid = rustix::process::geteuid().as_raw();
    ensure!(
        order.personal.is_some_and(|personal| personal.uid == uid),
        "the batch system runs it as another user; {hint}"
    );
    std::env::set_current_dir(&folder)
        .with_context(|| format!("cannot enter {}; {hint}", folder.display()))?;
    let private = tempfile::Builder::new().prefix("intertie-").tempdir_in("/tmp")?;
    rustix::process::umask(Mode::from_raw_mode(mandate.umask));

    let mut environment = inherited(home, uid);
    let of_script = mandate.script.iter().flat_map(|script| script.series.variables(position));
    let from_site = order.env.iter().cloned().chain(from_site);
    let from_site = from_site.filter(|(name, _)| SITES_VARIABLES.iter().any(|start| name.starts_with(start)));
    environment.extend(
        home.settings.iter().map(|(name, value)| (name.as_os_str().into(), value.as_os_str().into())),
    );
    let told = environment::as_slurm(order).into_iter().chain(of_script).chain(from_site);
    environment.extend(told.map(|(name, value)| (name.into(), value.into())));
    environment.extend([("PWD".into(), folder.into()), ("SLURM_SUBMIT_DIR".into(), mandate.folder().into())]);
    if starter == Starter::Slurm {
        // The real srun needs what Slurm has set.
        environment.extend(std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"SLURM")));
    } else {
        let tools = super::link_stand_ins(private.path(), &super::own_program()?)?;
        environment::add_stand_ins(&mut environment, order, &tools);
    }

    let mut words = Vec::new();
    if let Some(text) = &home.text {
        // The interpreter is started directly, since /tmp may not allow programs.
        words = home.interpreter().context("the script names no interpreter")?;
        ensure!(Path::new(&words[0]).exists(), lacks_interpreter(words[0].as_ref()));
        let script = private.path().join("script");
        fs::write(&script, text.as_os_str().as_bytes())?;
        words.push(script.into());
    }
    words.extend(home.words.iter().map(Into::into));
    let streams = mandate.script.as_ref().map(|script| open_streams(script, position, home.is_captured));
    let streams = streams.transpose()?.unwrap_or_default();
    home.take_limits()?;
    Ok((Program { words, environment: environment.into_iter().collect(), streams }, private))
}

/// Returns the submitter's variables that `--export` lets through. If it does not let all through, the job also gets
/// the variables of a login.
fn inherited(home: &HomeJob, uid: u32) -> BTreeMap<OsString, OsString> {
    let mut all = BTreeMap::from([("PATH".into(), environment::DEFAULT_PATH.into())]);
    if home.export.all {
        all.extend(
            home.variables.iter().map(|(name, value)| (name.as_os_str().into(), value.as_os_str().into())),
        );
    } else if let Some(user) = uzers::get_user_by_uid(uid) {
        let login = [
            ("HOME", user.home_dir().as_os_str()),
            ("SHELL", user.shell().as_os_str()),
            ("USER", user.name()),
            ("LOGNAME", user.name()),
        ];
        all.extend(login.map(|(name, value)| (name.into(), value.into())));
    }
    let named = home.export.named.iter().cloned();
    all.extend(named.map(|(name, value)| (OsString::from_vec(name), OsString::from_vec(value))));
    all
}

fn open_streams(script: &Printing, position: usize, is_captured: bool) -> Result<[Option<File>; 3]> {
    let [input, output, error] = script.streams.named(&script.series, position);
    let input =
        input.map(|name| File::open(&name).with_context(|| format!("cannot read {name}"))).transpose()?;
    let write = |name: &String| {
        let empty = (!script.streams.append).then(|| File::create(name)).transpose();
        let open = empty.and_then(|_| File::options().create(true).append(true).open(name));
        open.with_context(|| format!("cannot write {name}"))
    };
    let [error, output] = [error.or(output.clone()), output].map(|name| name.filter(|_| !is_captured));
    Ok([input, output.as_ref().map(write).transpose()?, error.as_ref().map(write).transpose()?])
}
