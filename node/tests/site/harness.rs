//! A site with a real daemon, used through the `intertie` command.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) struct Site {
    /// The user's current folder. The site's own is `site` in it.
    home: TempDir,
    daemon: Option<Child>,
    /// Put before each of its commands.
    pub(crate) prefix: Vec<String>,
}

/// What a command printed.
#[derive(Debug)]
pub(crate) struct Said {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Said {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Said {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.status, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn refused(&self, words: &[&str]) {
        assert_eq!((self.status, self.stderr.matches("error:").count()), (1, 1), "{self:?}");
        words.iter().for_each(|word| assert!(self.stderr.contains(word), "no {word:?} in {self:?}"));
    }
}

#[track_caller]
pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    let since = Instant::now();
    while !condition() {
        assert!(since.elapsed() < Duration::from_secs(90), "waited in vain");
        std::thread::sleep(
            (since.elapsed() / 20).clamp(Duration::from_millis(25), Duration::from_millis(200)),
        );
    }
}

pub(crate) fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Words up to ` -- `, after which the rest is a script for `sh`.
pub(crate) fn arguments(line: &str) -> Vec<&str> {
    match line.split_once(" -- ") {
        Some((flags, script)) => flags.split_whitespace().chain(["--", "sh", "-c", script]).collect(),
        None => line.split_whitespace().collect(),
    }
}

impl Site {
    /// `flags` are those of `init`.
    pub(crate) fn new(flags: &str) -> Self {
        Self::behind(vec![], flags)
    }

    pub(crate) fn behind(prefix: Vec<String>, flags: &str) -> Self {
        let site = Self { home: tempfile::tempdir().unwrap(), daemon: None, prefix };
        site.say(&format!("init {flags} --listen 127.0.0.1:{}", crate::cluster::ports(1))).ok();
        site
    }

    pub(crate) fn serving(flags: &str) -> Self {
        Self::configured(flags, "")
    }

    /// Each has an agreement with the next, whose invitation has the flags `terms`.
    pub(crate) fn line<const N: usize>(flags: [&str; N], terms: &str) -> [Self; N] {
        let sites = flags.map(Self::serving);
        sites.windows(2).for_each(|pair| pair[0].lend(&format!("unlimited {terms}"), &pair[1]));
        sites
    }

    /// With `lines` at the end of its config. On a machine without a sandbox, guests run without.
    pub(crate) fn configured(flags: &str, lines: &str) -> Self {
        let mut site = Self::new(flags);
        site.append_config(lines);
        site.start();
        if !site.has_sandbox() && site.json("status")["pools"][0].is_object() {
            site.reconfigure("isolation = \"sandbox\"", "isolation = \"none\"");
        }
        site
    }

    /// A site of 1 CPU, and its partner of 8 that lends `amounts`.
    pub(crate) fn pair(amounts: &str) -> (Self, Self) {
        let (north, south) = (Self::serving("north --cpus 1"), Self::serving("south --cpus 8"));
        south.lend(amounts, &north);
        (north, south)
    }

    /// It may borrow all that the other has, unless the words after the amounts say otherwise.
    pub(crate) fn lend(&self, amounts: &str, to: &Self) {
        let take = if amounts.contains("--take ") { "" } else { "--take unlimited" };
        to.say(&format!("join {}", self.say(&format!("invite {take} --give {amounts}")).ok())).ok();
    }

    pub(crate) fn has_sandbox(&self) -> bool {
        self.json("status")["enforced"]["sandbox"] == true
    }

    pub(crate) fn home(&self) -> &Path {
        self.home.path()
    }

    pub(crate) fn dir(&self) -> PathBuf {
        self.home().join("site")
    }

    pub(crate) fn address(&self) -> String {
        text(&self.json("status")["addresses"][0])
    }

    pub(crate) fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let words: Vec<_> =
            self.prefix.iter().map(String::as_str).chain([env!("CARGO_BIN_EXE_intertie")]).collect();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        command.current_dir(self.home()).env("INTERTIE_DIR", self.dir()).args(arguments(line));
        // Keeps out any token of whoever runs the tests.
        command
            .env_remove("BEARER_TOKEN")
            .env_remove("BEARER_TOKEN_FILE")
            .env("XDG_RUNTIME_DIR", self.home())
            .env("XDG_CACHE_HOME", self.home().join(".cache"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn say(&self, line: &str) -> Said {
        self.command(line).output().unwrap().into()
    }

    /// In the user's current folder.
    #[track_caller]
    pub(crate) fn shell(&self, script: &str) -> String {
        Said::from(Command::new("sh").args(["-ec", script]).current_dir(self.home()).output().unwrap()).ok()
    }

    /// Runs a bash script in the folder `project`, which holds nothing of the site's. It has `intertie` on its `PATH`.
    pub(crate) fn in_project(&self, script: &str) -> Said {
        let (folder, program) = (self.home().join("project"), Path::new(env!("CARGO_BIN_EXE_intertie")));
        fs::create_dir_all(&folder).unwrap();
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(folder).stdin(Stdio::null()).env_clear();
        command.env("PATH", format!("{}:/usr/bin:/bin", program.parent().unwrap().display()));
        command.env("HOME", self.home()).env("INTERTIE_DIR", self.dir()).output().unwrap().into()
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.home().join("log")).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        let said = self.say(&format!("--json {line}"));
        serde_json::from_str(&said.stdout).unwrap_or_else(|_| panic!("{said:?}"))
    }

    #[track_caller]
    pub(crate) fn list(&self, line: &str) -> Vec<Value> {
        let answer = self.json(line);
        answer.as_array().unwrap_or_else(|| panic!("{answer}")).clone()
    }

    #[track_caller]
    pub(crate) fn submit(&self, line: &str) -> String {
        self.say(&format!("submit {line}")).ok().trim().into()
    }

    /// Waits for an array, and gives the states of its tasks.
    pub(crate) fn final_states(&self, array: &str) -> Vec<String> {
        let array = self.json(&format!("job wait {array}"))["id"].clone();
        self.list("jobs")
            .iter()
            .filter(|task| task["array"] == array)
            .map(|task| text(&task["state"]))
            .collect()
    }

    pub(crate) fn await_output(&self, job: &str) {
        until(|| !self.say(&format!("job logs {job}")).stdout.is_empty());
    }

    pub(crate) fn start(&mut self) {
        let log = File::options().create(true).append(true).open(self.home().join("log")).unwrap();
        self.daemon = Some(self.command("serve").stderr(log).spawn().unwrap());
        until(|| {
            assert!(self.daemon.as_mut().unwrap().try_wait().unwrap().is_none(), "the daemon has ended");
            self.say("status").status == 0
        });
    }

    pub(crate) fn end(&mut self, with: Signal) -> Option<i32> {
        let mut daemon = self.daemon.take()?;
        signal(&daemon, with);
        daemon.wait().unwrap().code()
    }

    #[track_caller]
    pub(crate) fn edit_config(&self, old: &str, new: &str) {
        let path = self.dir().join("site.toml");
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains(old), "no {old:?} in the config");
        fs::write(path, text.replacen(old, new, 1)).unwrap();
    }

    /// In place of what was appended before.
    pub(crate) fn append_config(&self, lines: &str) {
        let (path, mark) = (self.dir().join("site.toml"), "\n# Appended\n");
        let text = fs::read_to_string(&path).unwrap();
        fs::write(path, format!("{}{mark}{lines}\n", text.split(mark).next().unwrap())).unwrap();
    }

    #[track_caller]
    pub(crate) fn reconfigure(&mut self, old: &str, new: &str) {
        self.end(Signal::TERM);
        self.edit_config(old, new);
        self.start();
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill().ok();
            daemon.wait().ok();
        }
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
        // A disk that discards each freed block at once takes a minute to delete an environment file by file.
        let remove = "find site/cache -type f -print0 | xargs -0r -n100 -P32 rm -f";
        Command::new("sh").args(["-c", remove]).current_dir(self.home()).output().ok();
    }
}

#[track_caller]
pub(crate) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string")).into()
}

/// The ledger that both sites hold once every contract between them is settled.
pub(crate) fn settled(one: &Site, other: &Site) -> Vec<Value> {
    let shared = |site: &Site| {
        let mut contracts = site.list("contract list");
        contracts.retain(|contract| contract["consumer"] != contract["provider"]);
        contracts
    };
    until(|| [one, other].into_iter().flat_map(shared).all(|contract| contract["state"] == "settled"));
    assert_eq!(shared(one), shared(other));
    shared(one)
}

/// The most CPUs held at one instant, by the jobs' own clocks.
pub(crate) fn most_at_once(site: &Site, jobs: &[String]) -> i64 {
    let mut changes = Vec::new();
    for job in jobs {
        assert_eq!(site.json(&format!("job wait {job}"))["state"], "done");
        let log = site.say(&format!("job logs {job}")).ok();
        changes.extend(log.lines().map(|time| time.parse::<u128>().unwrap()).zip([1, -1]));
    }
    changes.sort();
    let held = changes.iter().scan(0, |held, (_, change)| {
        *held += change;
        Some(*held)
    });
    held.max().unwrap()
}
