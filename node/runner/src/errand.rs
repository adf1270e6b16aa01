//! The process that runs one errand. It becomes the user before it reads what the errand is.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::JobId;
use rustix::fs::Mode;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::{Value, json};

use crate::delivery::{Destination, Plan};
use crate::deputy::last_words::cause;
use crate::deputy::{Errand, GUARDED, MADE, MOST_FILES, Stager, proofs, tool};
use crate::mandate::{Mandate, Numbers, Printing};
use crate::{delivery, deputy, identity, wrapper};

struct Agent {
    link: UnixStream,
    /// The deputy's folder of proofs, and the daemon's user. Without them the daemon has started this process itself.
    guard: Option<(OwnedFd, u32)>,
    mandate: Option<(Mandate, intertie_protocol::Hash)>,
    files: Vec<File>,
}

pub(crate) fn main(manner: &str, stager: Stager) -> Result<()> {
    wrapper::detach()?;
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut guard = None;
    if manner == GUARDED {
        let daemon = rustix::net::sockopt::socket_peercred(&link)?.uid.as_raw();
        guard = Some((io::stdout().as_fd().try_clone_to_owned()?, daemon));
    }
    wrapper::hang_up()?;
    let mut agent = Agent { link, guard, mandate: None, files: vec![] };
    match agent.accept() {
        Ok(Errand::Supervise { order, variables })
            if !agent.is_for_slurm()
                && let Some((mandate, _)) = agent.mandate.take() =>
        {
            agent.answer(Ok(json!(std::process::id())))?;
            wrapper::supervise_for_user(&order, mandate, variables, agent.files)
        }
        errand => {
            let result = errand.and_then(|errand| agent.run(errand, stager));
            agent.answer(result)
        }
    }
}

impl Agent {
    fn answer(&self, result: Result<Value>) -> Result<()> {
        Ok(writeln!(&self.link, "{}", json!(result.map_err(|error| format!("{error:#}"))))?)
    }

    /// Becomes the user, and then reads the errand.
    fn accept(&mut self) -> Result<Errand> {
        let (mut header, mut space) =
            ([0; 5], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))]);
        let mut passed = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(&self.link, &mut [IoSliceMut::new(&mut header)], &mut passed, RecvFlags::CMSG_CLOEXEC)?;
        ensure!(received.bytes == header.len(), "the errand names no user");
        for message in passed.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files.map(File::from));
            }
        }
        let [uid @ .., has_mandate] = header;
        let uid = u32::from_le_bytes(uid);
        if self.guard.is_some() {
            identity::check_ordinary(uid)?;
        }
        identity::assume(uid)?;

        if has_mandate != 0 && !self.files.is_empty() {
            self.mandate = Some(Mandate::read(&self.files.remove(0))?);
        }
        if let Some((proofs, _)) = &self.guard {
            let (_, hash) = self.mandate.as_ref().context("the deputy acts only on a user's mandate")?;
            proofs::check(proofs.as_fd(), *hash, uid)?;
        }
        let mut line = String::new();
        BufReader::new((&self.link).take(4 << 20)).read_line(&mut line)?;
        let errand = serde_json::from_str(&line)
            .context("the errand cannot be read; daemon and deputy must be of one version")?;
        let is_for_token = self.mandate.as_ref().map(|(mandate, _)| mandate.is_for_token);
        let is_allowed = match errand {
            Errand::Retire => true,
            Errand::Stage { .. } => is_for_token != Some(false),
            _ => is_for_token != Some(true),
        };
        ensure!(is_allowed, "the mandate does not allow that");
        Ok(errand)
    }

    fn mandate(&self) -> Result<&Mandate> {
        self.mandate.as_ref().map(|(mandate, _)| mandate).context("the job has no mandate")
    }

    /// Whether the mandate is for a script that Slurm has as it is. Such a mandate lets nothing be run or submitted.
    fn is_for_slurm(&self) -> bool {
        self.mandate().is_ok_and(|one| one.home.as_ref().is_some_and(|home| home.is_slurms))
    }

    fn trusted(&self, config: Option<PathBuf>) -> Result<Option<PathBuf>> {
        let (Some(named), Some((_, daemon))) = (&config, &self.guard) else { return Ok(config) };
        deputy::trusted_config(named, *daemon).map(Some)
    }

    fn run(&mut self, errand: Errand, stager: Stager) -> Result<Value> {
        match errand {
            Errand::Tool { line, input, config } => return self.tool(&line, &input, config).map(Value::from),
            Errand::MakeFolder(draft) => {
                ensure!(
                    draft.metadata()?.mode() & 0o7777 == 0o2733,
                    "{} is no draft of a spool",
                    draft.display()
                );
                rustix::process::umask(Mode::empty());
                fs::DirBuilder::new().mode(0o770).create(draft.join(MADE))?;
            }
            Errand::Clear(folder) => {
                let is_spooled = folder
                    .join(wrapper::folder::ORDER)
                    .symlink_metadata()
                    .is_ok_and(|order| self.guard.as_ref().is_none_or(|(_, daemon)| order.uid() == *daemon));
                ensure!(is_spooled, "{} is no folder of a spool", folder.display());
                wrapper::removal::remove(&wrapper::folder::Folder::at(folder).scratch())?;
            }
            Errand::End(mark) => wrapper::tree::end_marked(&mark),
            Errand::Deliver { job, number, rank } => return self.deliver(job, number, rank).map(Value::from),
            Errand::LastWords(numbers) => return Ok(self.last_words(numbers)?.into()),
            Errand::AtEnd(ended) => crate::at_end::carry_out(self.mandate()?, &ended)?,
            Errand::Stage { site, request } => {
                let files = std::mem::take(&mut self.files);
                self.mandate().map(|mandate| rustix::process::umask(Mode::from_raw_mode(mandate.umask))).ok();
                return stager(request, &site, self.mandate().ok(), files);
            }
            Errand::Retire => {
                if let Some(((proofs, _), (_, hash))) = self.guard.as_ref().zip(self.mandate.as_ref()) {
                    proofs::remove(proofs.as_fd(), *hash)?;
                }
            }
            Errand::Supervise { .. } => bail!("the job has no mandate to run anything"),
        }
        Ok(Value::Null)
    }

    fn tool(&self, line: &[String], input: &str, config: Option<PathBuf>) -> Result<String> {
        let is_own_script = self.is_for_slurm();
        let words: Vec<_> = line.iter().map(String::as_str).collect();
        let variable = match words[..] {
            ["scancel" | "squeue" | "sacct", ..] | ["scontrol", "uhold" | "release", _] => "SLURM_CONF",
            ["scontrol", "update", job, reservation]
                if job.starts_with("JobId=") && reservation.starts_with("ReservationName=") =>
            {
                "SLURM_CONF"
            }
            ["sbatch", ..] if !is_own_script => "SLURM_CONF",
            ["condor_submit" | "condor_release" | "condor_rm", ..] if !is_own_script => "CONDOR_CONFIG",
            _ => bail!("that command is no part of this job"),
        };
        let config = self.trusted(config)?.or_else(|| std::env::var_os(variable).map(PathBuf::from));
        let (printed, _) = tool::run(line, input, config.map(|path| (variable, path)), None)?;
        Ok(printed)
    }

    fn deliver(&mut self, job: JobId, number: Option<u32>, rank: usize) -> Result<String> {
        let files = std::mem::take(&mut self.files).try_into().ok().context("a file is missing")?;
        let ([mut stdout, mut stderr, mut archive], mandate): ([File; 3], _) = (files, self.mandate()?);
        let Printing { series, streams, chdir } =
            mandate.script.as_ref().context("only a script is delivered")?;
        rustix::process::umask(Mode::from_raw_mode(mandate.umask));
        let into = delivery::folder_of_part(mandate.folder(), rank);
        if rank > 0 {
            fs::create_dir(&into)
                .or_else(|error| if into.symlink_metadata()?.is_dir() { Ok(()) } else { Err(error) })?;
        }
        let logs = streams.logs(series, mandate.position(number)?, chdir.as_deref());
        let deliveries: Vec<_> = logs.into_iter().map(Destination::from).collect();
        let plan = Plan {
            job,
            into: &into,
            before: &mandate.before,
            unstamped_until: None,
            deliveries: &deliveries,
        };
        let streams = Some([&mut stdout as &mut dyn Read, &mut stderr]);
        let delivered = delivery::deliver(&plan, streams, &mut archive);
        Ok(delivered
            .with_context(|| format!("its results could not be written into {}", into.display()))?
            .note)
    }

    fn last_words(&self, numbers: Numbers) -> Result<String> {
        let mandate = self.mandate()?;
        let [output, error] = mandate.logs(numbers).context("the job prints to no file")?;
        if let Some(absent) = [&output, &error].into_iter().flatten().find(|path| !path.exists()) {
            return Ok(format!("it could not write {}", absent.display()));
        }
        if mandate.script.as_ref().is_some_and(|script| script.streams.append) {
            // The last lines of a file that is appended to may be another job's.
            return Ok(String::new());
        }
        let path = error.or(output).filter(|path| path.is_file()).context("the job prints to no file")?;
        let words = cause(File::open(path)?)?;
        let interpreter = mandate.home.as_ref().and_then(|home| home.interpreter()?.into_iter().next());
        // Slurm's own message names its copy of the script, which does exist.
        Ok(match interpreter.filter(|_| words.contains("execve()") && words.contains("No such file")) {
            Some(program) => intertie_host::shebang::lacks_interpreter(program.as_ref()),
            None => words,
        })
    }
}
