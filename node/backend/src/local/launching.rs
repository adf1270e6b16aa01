//! Starting wrappers through the runner's launcher, and the probe without it.

use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use intertie_runner::wrapper::{PROBE, launcher};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

pub(super) struct Launching {
    /// The `intertie` binary.
    pub(super) program: PathBuf,
    /// The socket to the launcher, which is started when the first job needs it.
    launcher: Mutex<Option<UnixStream>>,
}

/// Keeps the daemon's variables and its current folder from a process of the runner's.
fn bare(command: Command) -> tokio::process::Command {
    let mut command = tokio::process::Command::from(command);
    let kept = ["PATH", "HOME", "USER"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.env_clear().envs(kept).current_dir("/").stderr(Stdio::null());
    command
}

async fn pass(to: &UnixStream, wire: &std::os::unix::net::UnixStream) -> io::Result<()> {
    to.async_io(Interest::WRITABLE, || launcher::request(to, wire)).await
}

fn for_tokio(stream: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

impl Launching {
    pub(super) fn new(program: PathBuf) -> Self {
        Self { program, launcher: Mutex::default() }
    }

    /// Starts a wrapper, and returns its complaint if it has one. The order goes through a socket, since it may hold secrets.
    pub(super) async fn wrap(&self, order: &impl Serialize) -> io::Result<String> {
        let (order, (own, its)) = (serde_json::to_vec(order)?, std::os::unix::net::UnixStream::pair()?);
        self.ask_launcher(its).await?;
        let (mut wire, mut said) = (for_tokio(own)?, String::new());
        wire.write_all(&order).await?;
        wire.shutdown().await?;
        wire.read_to_string(&mut said).await?;
        Ok(said)
    }

    /// Starts a new launcher if the last one has been killed.
    async fn ask_launcher(&self, wire: std::os::unix::net::UnixStream) -> io::Result<()> {
        let mut running = self.launcher.lock().await;
        if let Some(socket) = &*running
            && pass(socket, &wire).await.is_ok()
        {
            return Ok(());
        }
        let (command, socket) = launcher::command(&self.program)?;
        bare(command).spawn()?;
        pass(running.insert(for_tokio(socket)?), &wire).await
    }

    /// Runs the probe, and returns what it has printed.
    pub(super) async fn probe(&self, host: &impl Serialize) -> io::Result<Vec<u8>> {
        let mut command = bare(Command::new(&self.program));
        command.arg0(PROBE).arg(hex::encode(intertie_host::random::<16>()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            stdin.write_all(&serde_json::to_vec(host)?).await?;
        }
        Ok(child.wait_with_output().await?.stdout)
    }
}
