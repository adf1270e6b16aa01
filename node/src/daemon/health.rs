//! Waiting for a full disk, watching the clock, and starting the daemon anew in the same process.

use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use intertie_core::Site;
use intertie_host::clock;
use intertie_host::clock::Anchor;
use intertie_protocol::{Offer, Span};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::Daemon;
use crate::folder::Folder;

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// It is as safe as `kill -9`, and the process keeps its id.
pub(crate) fn restart(why: &str) -> ! {
    tracing::warn!("the daemon starts anew: {why}");
    super::finish_log();
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    let error = std::process::Command::new("/proc/self/exe").arg0(name).args(arguments).exec();
    crate::screen::tell(&format!("error: the daemon could not start anew, and stops: {error}"));
    std::process::exit(1)
}

/// After a restart the process has lost its name, and has wrappers as children that nothing waits for.
pub(crate) fn tidy_process() {
    rustix::thread::set_name(c"intertie").ok();
    let children = std::fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()));
    let children: Vec<_> = children
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|id| Pid::from_raw(id.parse().ok()?))
        .collect();
    if !children.is_empty() {
        std::thread::spawn(move || {
            children.into_iter().for_each(|id| _ = waitpid(Some(id), WaitOptions::empty()))
        });
    }
}

/// A site with open business keeps the time that it had before it was started again.
pub(super) fn resume_time(folder: &Folder) {
    let text = std::fs::read(folder.clock()).unwrap_or_default();
    serde_json::from_slice(&text).iter().for_each(Anchor::adopt);
}

impl Daemon {
    pub(crate) fn take_system_clock(&self) -> ! {
        let _no_more_anchors = self.anchor.lock();
        std::fs::remove_file(self.folder.clock()).ok();
        restart("it takes the system's clock")
    }

    fn keep_anchor(&self) {
        let mut kept = self.anchor.lock().expect("a panic ends the process");
        let moved = Anchor::present().filter(|new| !kept.as_ref().is_some_and(|old| old.is_near(new)));
        let write = |anchor: &Anchor| std::fs::write(self.folder.clock(), serde_json::to_vec(anchor)?);
        if moved.as_ref().is_some_and(|anchor| write(anchor).is_ok()) {
            *kept = moved;
        }
    }
}

pub(crate) fn words_on_jump() -> Option<String> {
    let ahead = clock::jump()?;
    Some(format!(
        "the system's clock has jumped {} by {}, and the site keeps its own time; if the clock is right, run `intertie restart --take-clock`",
        if ahead > 0 { "forward" } else { "back" },
        Span::seconds((ahead.unsigned_abs() + 500) / 1000)
    ))
}

/// The jump was a correction if most partners agree with the system's clock and not with the site.
fn was_corrected(site: &Site, ahead: i64) -> bool {
    let partners = site.peers().filter(|(_, state)| state.connected && state.agreements > 0);
    let offsets: Vec<_> = partners.filter_map(|(_, state)| state.contact?.offset).collect();
    let skew = Offer::DEFAULT_SKEW.0;
    let agreeing =
        offsets.iter().filter(|offset| offset.unsigned_abs() > skew && offset.abs_diff(ahead) <= skew);
    agreeing.count() * 2 > offsets.len() && site.live_entries().all(|entry| entry.contract.receipt.is_some())
}

pub(super) async fn watch_clock(daemon: Arc<Daemon>) {
    let mut had_jumped = false;
    loop {
        daemon.keep_anchor();
        let jump = clock::jump();
        if !std::mem::replace(&mut had_jumped, jump.is_some()) {
            words_on_jump().iter().for_each(|words| tracing::warn!("{words}"));
        }
        if let Some(ahead) = jump
            && daemon.engine.query(move |site| was_corrected(site, ahead)).await
        {
            daemon.take_system_clock();
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// A site with nothing but its keys knows no address, and its partners may not know its new one.
pub(super) async fn call_partners(daemon: Arc<Daemon>) {
    let unknown = |site: &Site| {
        let recovery = site.recovery().filter(|one| one.heard.is_empty() && !one.addresses.is_empty());
        recovery.map(|recovery| recovery.addresses.clone())
    };
    while let Some(addresses) = daemon.engine.query(unknown).await {
        daemon.net.dial_each(&addresses).await;
        tokio::time::sleep(Duration::from_secs(15)).await;
    }
}
