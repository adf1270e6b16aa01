//! Starting at most once, following, stopping and losing a job.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;
use std::{env, fs};

use intertie_backend::local::Settings;
use intertie_protocol::{Ending, Hash, Span};
use intertie_runner::order::Order;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{Site, backend, contract, now, rerun, run, settings, shell, until};

/// A `sleep` that can be told from every other on the machine.
struct Sleeper(String);

impl Sleeper {
    fn new() -> Self {
        Self(format!("100.{}", fastrand::u64(..)))
    }

    /// Three of them: in the background, orphaned in a new session, and with no environment.
    fn scatter(&self) -> String {
        let sleep = format!("sleep {}", self.0);
        format!("{sleep} & (setsid {sleep} &); (env -i setsid {sleep} &)")
    }

    fn pids(&self) -> Vec<Pid> {
        let wanted = format!("sleep\0{}\0", self.0);
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter(|entry| fs::read_to_string(entry.path().join("cmdline")).is_ok_and(|line| line == wanted))
            .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
            .collect()
    }

    /// The supervisor and the wrapper above them.
    fn ancestors(&self) -> (Pid, Pid) {
        let parent = |pid: &Pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            Pid::from_raw(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?)
        };
        let supervises = |pid: &Pid| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.starts_with("intertie-wrapper\0"))
        };
        let mut found = std::iter::successors(self.pids().pop(), parent).filter(supervises);
        found.next().zip(found.next()).expect("a supervisor and a wrapper")
    }
}

#[tokio::test]
async fn a_job_gives_its_exit_status_and_streams() {
    let site = Site::new();
    for sandbox in site.modes().await {
        let before = now();
        let job =
            site.run(shell("cat; echo out > /dev/stdout; echo err > /dev/stderr; exit 7", sandbox)).await;
        job.ended(Ending::Exited(7));
        assert_eq!((&*job.stdout, &*job.stderr, &*job.outcome.note), ("out\n", "err\n", ""));
        assert!(job.outcome.started.is_some_and(|started| before <= started && started <= job.outcome.ended));
        site.run(shell("kill -9 $$", sandbox)).await.ended(Ending::Signalled(9));
        site.run(shell("kill -PIPE 0", sandbox)).await.ended(Ending::Signalled(13));
    }
}

#[tokio::test]
async fn a_command_that_cannot_run_ends_as_in_a_shell() {
    let site = Site::new();
    for sandbox in site.modes().await {
        for (command, code, words) in [
            (&["no-such-program"][..], 127, "no-such-program: command not found"),
            (&[], 127, "command not found"),
            (&["/etc/passwd"], 126, "cannot execute"),
            (&["echo", "a\0b"], 126, "cannot execute"),
        ] {
            let command = command.iter().map(ToString::to_string).collect();
            let job = site.run(Order { command, ..shell("", sandbox) }).await;
            assert!(job.ended(Ending::Exited(code)).stderr.contains(words), "{job:?}");
        }
    }
}

#[tokio::test]
async fn a_job_inherits_no_variable_or_descriptor() {
    let site = Site::new();
    // Unlike the standard library's, this descriptor survives `exec`.
    let _leaky = rustix::io::dup(fs::File::open("/dev/null").unwrap()).unwrap();
    for sandbox in site.modes().await {
        let env = vec![("GREETING".into(), "hello there".into())];
        let job = site.run(Order { command: vec!["env".into()], env, ..shell("", sandbox) }).await;
        let known = ["GREETING", "HOME", "INTERTIE_RUN", "INTERTIE_STEPS", "PATH", "PWD", "TMPDIR", "USER"];
        assert!(
            job.succeeded().lines().all(|line| known.iter().any(|name| line.starts_with(name))),
            "{job:?}"
        );
        assert!(job.stdout.contains("GREETING=hello there\n"));
        let home = if sandbox { "/work".to_owned() } else { env::var("HOME").unwrap_or_default() };
        assert!(job.stdout.contains(&format!("HOME={home}")));
        assert_eq!(site.run(shell("ls /proc/$$/fd; true", sandbox)).await.succeeded(), "0\n1\n2\n");
    }
}

#[tokio::test]
async fn launching_many_times_runs_once_and_gives_one_outcome() {
    let (site, contract) = (Site::new(), contract());
    let log = site.path().join("log");
    let order = shell(&format!("echo ran >> {}; echo hello", log.display()), false);
    let jobs = futures::future::join_all((0..8).map(|_| run(&site.backend, contract, order.clone()))).await;
    let later = run(&backend(settings(site.path())), contract, order).await;
    assert_eq!(later.succeeded(), "hello\n");
    assert!(jobs.iter().all(|job| job.outcome == later.outcome));
    assert_eq!(fs::read_to_string(log).unwrap(), "ran\n");
}

#[tokio::test]
async fn a_stopped_or_late_contract_never_starts() {
    let (site, stopped, late) = (Site::new(), contract(), contract());
    let order = shell(&format!("touch {}/ran", site.path().display()), false);
    site.backend.stop(stopped).await;
    site.backend.stop(stopped).await;
    let overdue = Order { start_by: now() - Span(1), ..order.clone() };
    run(&site.backend, late, overdue).await.ended(Ending::NotStarted).notes("start time");
    for contract in [stopped, late, stopped] {
        run(&site.backend, contract, order.clone()).await.ended(Ending::NotStarted);
    }
    assert!(!site.path().join("ran").exists());
}

#[tokio::test]
async fn a_stop_that_races_the_launch_never_misreports() {
    let site = Site::new();
    for delay in 0..20 {
        let contract = contract();
        let trace = site.path().join(contract.short());
        let order = shell(&format!(": > {}; exec sleep 100", trace.display()), false);
        let stop = async {
            tokio::time::sleep(Span(delay).into()).await;
            site.backend.stop(contract).await;
        };
        let (job, ()) = tokio::join!(run(&site.backend, contract, order), stop);
        match job.outcome.ending {
            Ending::NotStarted => assert!(!trace.exists()),
            ending => assert_eq!(ending, Ending::Cancelled),
        }
    }
}

#[tokio::test]
async fn a_wrapper_that_cannot_be_started_means_not_started() {
    let site = Site::new();
    for program in ["/no/such/program", "/bin/true"] {
        let broken = backend(Settings { program: program.into(), ..settings(site.path()) });
        assert!(broken.probe().await.sandbox.is_err_and(|why| why.contains(program)));
        let job = run(&broken, contract(), shell("true", false)).await;
        job.ended(Ending::NotStarted).notes("wrapper");
        assert_eq!(run(&site.backend, job.contract, shell("true", false)).await.outcome, job.outcome);
    }
}

#[tokio::test]
async fn a_cancelled_job_may_save_its_work_even_beneath_a_shell() {
    let site = Site::new();
    for sandbox in site.modes().await {
        let inner =
            "trap 'sleep 0.1; echo saved; touch state; exit' TERM; echo up; while :; do sleep 0.05; done";
        let order =
            Order { outputs: vec!["state".into()], ..shell(&format!("sh -c \"{inner}\"; true"), sandbox) };
        let contract = contract();
        let job = site.start(contract, order).await;
        site.backend.stop(contract).await;
        let job = job.await.unwrap();
        assert_eq!(job.ended(Ending::Cancelled).stdout, "up\nsaved\n");
        assert!(job.outcome.outputs.is_some());
        site.backend.stop(contract).await;
    }
}

#[tokio::test]
async fn a_job_is_timed_out_even_if_it_ignores_sigterm() {
    let site = Site::new();
    let jobs = site.modes().await.into_iter().flat_map(|sandbox| {
        ["sleep 100", "trap '' TERM; sleep 100"]
            .map(|script| site.run(Order { duration: Span(300), ..shell(script, sandbox) }))
    });
    for job in futures::future::join_all(jobs).await {
        job.ended(Ending::TimedOut);
        assert_eq!(job.outcome.note, "");
    }
}

#[tokio::test]
async fn the_whole_tree_ends_with_the_command() {
    let site = Site::new();
    for sandbox in site.modes().await {
        let (sleeper, contract) = (Sleeper::new(), contract());
        let script = format!("{}; echo up; until [ -e go ]; do sleep 0.01; done", sleeper.scatter());
        let job = site.start(contract, shell(&script, sandbox)).await;
        until(|| sleeper.pids().len() == 3).await;
        fs::write(site.path().join(format!("jobs/{contract}/scratch/work/go")), "").unwrap();
        job.await.unwrap().succeeded();
        assert_eq!(sleeper.pids(), []);
    }
}

#[tokio::test]
async fn a_job_whose_supervisors_are_killed_is_ended_and_lost() {
    let site = Site::new();
    for sandbox in site.modes().await {
        for (kill_supervisor, kill_wrapper) in [(true, false), (false, true), (true, true)] {
            let (sleeper, contract) = (Sleeper::new(), contract());
            // With both dead and no cgroup or sandbox, a process is known only by its environment.
            let scatter = if kill_supervisor && kill_wrapper {
                sleeper.scatter().replace("env -i", "")
            } else {
                sleeper.scatter()
            };
            let order = shell(&format!("{scatter}; echo up; wait"), sandbox);
            let job = site.start(contract, order.clone()).await;
            until(|| {
                sleeper.pids().len() == 3 && site.path().join(format!("jobs/{contract}/started")).exists()
            })
            .await;
            let (supervisor, wrapper) = sleeper.ancestors();
            if kill_supervisor && kill_wrapper {
                kill_process(wrapper, Signal::STOP).unwrap();
            }
            for (pid, _) in
                [(supervisor, kill_supervisor), (wrapper, kill_wrapper)].into_iter().filter(|pair| pair.1)
            {
                kill_process(pid, Signal::KILL).unwrap();
            }
            let job = job.await.unwrap();
            assert_eq!(job.ended(Ending::Lost).stdout, "up\n");
            assert_eq!(sleeper.pids(), []);
            assert_eq!(run(&site.backend, contract, order).await.outcome, job.outcome);
        }
    }
}

const STAND_IN_SITE: &str = "BACKEND_TEST_SITE";

fn waiting_job(site: &Path) -> (Hash, Order) {
    let script = format!("echo up; until [ -e {}/go ]; do sleep 0.01; done; echo done", site.display());
    (Hash::of(b"waiting"), shell(&script, false))
}

/// Runs a second time in a child process, as the daemon that is killed.
#[tokio::test]
async fn a_job_outlives_its_daemon() {
    if let Some(site) = env::var_os(STAND_IN_SITE) {
        let (contract, order) = waiting_job(site.as_ref());
        run(&backend(settings(site.as_ref())), contract, order).await;
        return;
    }
    let site = Site::new();
    let (contract, order) = waiting_job(site.path());
    let mut daemon = rerun(&env::current_exe().unwrap(), "lifecycle::a_job_outlives_its_daemon");
    daemon.env(STAND_IN_SITE, site.path()).process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped());
    let daemon = daemon.spawn().unwrap();
    until(|| site.stdout(contract) == "up\n").await;
    kill_process_group(Pid::from_child(&daemon), Signal::KILL).unwrap();
    // This returns only if the wrapper holds neither of the daemon's pipes.
    daemon.wait_with_output().unwrap();

    site.backend.purge(contract).await;
    let release = |_| fs::write(site.path().join("go"), "").unwrap();
    assert_eq!(site.backend.run(contract, order, release).await.ending, Ending::Exited(0));
    assert_eq!(site.stdout(contract), "up\ndone\n");
}

#[tokio::test]
async fn purging_removes_a_contract() {
    let site = Site::new();
    let contract = site.run(shell("echo hello", false)).await.contract;
    site.backend.probe().await;
    assert_eq!(site.backend.contracts().unwrap(), [contract]);
    site.backend.purge(contract).await;
    site.backend.purge(contract).await;
    assert_eq!(fs::read_dir(site.path().join("jobs")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_site_path_may_be_longer_than_a_socket_address() {
    let site = Site::new();
    let backend = backend(settings(&site.path().join("long ".repeat(40))));
    run(&backend, contract(), shell("true", false)).await.succeeded();
}
