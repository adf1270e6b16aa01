//! Starts a wrapper as a daemon or a batch system would, and reads what it leaves.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use intertie_host::clock::now;
use intertie_protocol::{Amount, Bundle, Extra, Hash, Member, Outcome, Part, Span};
use intertie_runner::journal;
use intertie_runner::order::Order;
use intertie_runner::wrapper::folder::{self, Folder};
use intertie_runner::wrapper::{Host, IN_BATCH, Starter, cgroup, launcher};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// An order for one shell script that is no bundle.
pub(crate) fn job(script: &str, sandbox: bool) -> Order {
    Order {
        trees: vec![],
        input_tree: None,
        modules: None,
        outbound: None,
        forbids_images: false,
        yields: false,
        command: ["sh", "-c", script].map(String::from).into(),
        env: vec![("N".into(), "the order's".into())],
        inputs: None,
        outputs: vec![],
        output_limit: 64 << 20,
        amount: Amount { cpus: 1, memory: 256 << 20, gpus: 0 },
        not_before: now(),
        start_by: now() + Span::minutes(1),
        duration: Span::minutes(3),
        sandbox,
        run_as: None,
        parts: vec![],
        is_one_node: true,
        is_virtual: false,
        is_networked: false,
        cluster: None,
        clock: None,
        grace: Span(300),
        extras: vec![],
        personal: None,
        disk: Default::default(),
    }
}

/// An order with a member for each script. Each has its index in `N`, and an empty script stands for the order's command.
pub(crate) fn bundle(scripts: &[&str], sandbox: bool) -> Order {
    let member = |(index, script): (usize, &&str)| Member {
        values: vec![index.to_string()],
        command: (!script.is_empty()).then(|| job(script, sandbox).command),
    };
    let (limit, slice) = (Span::minutes(1), Span::minutes(1));
    let members = scripts.iter().enumerate().map(member).collect();
    let bundle = Bundle { limit, slice, variables: vec!["N".into()], members };
    Order { extras: vec![Extra::Bundle(bundle)], ..job("echo usual $N", sandbox) }
}

pub(crate) fn terms(order: &mut Order) -> &mut Bundle {
    let Some(Extra::Bundle(bundle)) = order.extras.first_mut() else { panic!("it is no bundle") };
    bundle
}

pub(crate) fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !is_so() {
        assert!(begun.elapsed() < Duration::from_secs(60), "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) struct Running {
    site: TempDir,
    pub(crate) folder: Folder,
    /// The wrapper of a batch job, and otherwise the launcher that has forked it.
    started: Child,
    members: usize,
}

pub(crate) struct Ended {
    site: TempDir,
    pub(crate) contract: Outcome,
    pub(crate) members: Vec<Outcome>,
}

impl Running {
    pub(crate) fn start(order: &Order) -> Self {
        Self::start_by(Starter::Daemon, order)
    }

    pub(crate) fn start_by(starter: Starter, order: &Order) -> Self {
        let (site, contract) = (tempfile::tempdir().unwrap(), Hash::of(b"contract"));
        let (folder, cgroups) = (Folder::of(site.path(), contract), cgroup::discover().unwrap());
        folder.create().unwrap();
        let host =
            Host { site: site.path().into(), share: vec![], hidden: vec![], gpus: 0, cgroups, starter };
        let program = std::env::current_exe().unwrap();
        let started = if starter == Starter::Daemon {
            let (mut command, socket) = launcher::command(&program).unwrap();
            let (started, (mut wire, its)) =
                (command.env_clear().spawn().unwrap(), UnixStream::pair().unwrap());
            launcher::request(socket, its).unwrap();
            wire.write_all(&serde_json::to_vec(&(host, contract, order)).unwrap()).unwrap();
            wire.shutdown(Shutdown::Write).unwrap();
            assert_eq!(io::read_to_string(wire).unwrap(), "");
            started
        } else {
            fs::write(folder.beside(folder::ORDER), serde_json::to_vec(&(&host, order)).unwrap()).unwrap();
            let mut command = Command::new(program);
            command.env_clear().stdin(Stdio::null()).arg(IN_BATCH).current_dir(folder.beside(""));
            if starter == Starter::Condor {
                command.stdout(File::create(folder.file(Part::Stdout)).unwrap()).stderr(Stdio::null());
            }
            command.spawn().unwrap()
        };
        Self { site, folder, started, members: order.bundle().map_or(0, |bundle| bundle.members.len()) }
    }

    /// Connects to the wrapper, if that was started for a daemon and still lives.
    fn socket(&self) -> Option<UnixStream> {
        UnixStream::connect(&self.folder.address().unwrap().path).ok()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        let listener = self.socket().map(|socket| rustix::net::sockopt::socket_peercred(socket).unwrap().pid);
        kill_process(listener.unwrap_or(Pid::from_child(&self.started)), signal).unwrap();
    }

    fn journal(&self) -> Vec<u8> {
        fs::read(self.folder.file(Part::Stdout)).unwrap_or_default()
    }

    pub(crate) fn handed_back(&self) -> Option<usize> {
        journal::handed_back(&self.journal()[..], self.members).unwrap()
    }

    /// Waits until the journal shows that this member has printed something.
    pub(crate) fn wait_for_output_of(&self, member: usize) {
        let read = || journal::split(&self.journal()[..], self.members, false, |_, _| tempfile::tempfile());
        wait_until("a member's output", || read().unwrap()[member].stdout.is_some());
    }

    pub(crate) fn cancel(&self) {
        self.socket().unwrap().write_all(&[0]).unwrap();
    }

    pub(crate) fn finish(mut self) -> Ended {
        self.started.wait().unwrap();
        while let Some(mut socket) = self.socket() {
            io::copy(&mut socket, &mut io::sink()).ok();
        }
        let (is_whole, contract) = (self.folder.outcome().unwrap().is_none(), self.folder.settle().unwrap());
        let (journal, site) = (self.journal(), self.site);
        assert_eq!(contract.stdout.map(|blob| blob.hash), (!journal.is_empty()).then(|| Hash::of(&journal)));
        let open = |member, part| File::create_new(site.path().join(format!("{member}-{part:?}")));
        let members = journal::split(&journal[..], self.members, is_whole, open).unwrap();
        Ended { site, contract, members }
    }
}

impl Ended {
    pub(crate) fn path(&self, member: usize, part: Part) -> PathBuf {
        self.site.path().join(format!("{member}-{part:?}"))
    }

    pub(crate) fn text(&self, member: usize, part: Part) -> String {
        fs::read_to_string(self.path(member, part)).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn assert_endings(
        &self,
        contract: intertie_protocol::Ending,
        members: &[intertie_protocol::Ending],
    ) {
        let found: Vec<_> = self.members.iter().map(|member| member.ending).collect();
        assert_eq!(
            (self.contract.ending, &found[..]),
            (contract, members),
            "{:?} {:#?}",
            self.contract,
            self.members
        );
    }
}
