//! The clock, the sandbox, and the means to act as users.

use intertie_backend::local;
use intertie_protocol::Offer;

use super::{Finding, Patient};
use crate::config::Loaded;

const SET_CLOCK: &str = "keep it set, as with `timedatectl set-ntp true` or chrony";

/// `None` where the kernel does not say.
#[allow(unsafe_code)]
fn is_synchronised() -> Option<bool> {
    // SAFETY: `timex` is plain integers, and with no mode set the call only fills it in.
    let state = unsafe { libc::adjtimex(&mut std::mem::zeroed()) };
    (state >= 0).then_some(state != libc::TIME_ERROR)
}

pub(super) fn clock(patient: &Patient) -> Vec<Finding> {
    let jump = patient.status.as_ref().and_then(|status| status.clock_jump_ms).map(|ahead| {
        let finding =
            format!("the system's clock has jumped by {:+} s, and the site keeps its own time", ahead / 1000);
        Finding::failed(finding, "if the system's clock is right, run `intertie restart --take-clock`")
    });
    let offsets = || patient.partners.iter().filter_map(|peer| Some((&peer.name, peer.clock_offset_ms?)));
    let apart = offsets().filter(|(_, offset)| offset.unsigned_abs() > Offer::DEFAULT_SKEW.0 / 4).map(
        |(name, offset)| {
            let finding = format!(
                "the clock of {name} is {:+} s from this one, and past {} no job moves",
                offset / 1000,
                Offer::DEFAULT_SKEW
            );
            let judge = if offset.unsigned_abs() > Offer::DEFAULT_SKEW.0 {
                Finding::failed
            } else {
                Finding::warning
            };
            judge(finding, format!("at both sites, {SET_CLOCK}"))
        },
    );
    let drifts = (is_synchronised() == Some(false))
        .then(|| Finding::warning("nothing keeps the system's clock set", SET_CLOCK));
    let widest = offsets().map(|(_, offset)| offset.unsigned_abs()).max();
    let well = widest.map_or("it has not jumped; there is no partner's to compare it with".into(), |ms| {
        format!("within {ms} ms of each partner's")
    });
    Finding::all_or(jump.into_iter().chain(apart).chain(drifts), well)
}

/// Whether it works, and whether CPU limits are enforced.
fn probe(patient: &Patient, loaded: &Loaded) -> anyhow::Result<(Result<(), String>, bool)> {
    if let Some(status) = &patient.status {
        return Ok((
            status.enforced.sandbox_problem.clone().map_or(Ok(()), Err),
            status.enforced.cpu.is_some(),
        ));
    }
    let backend = local::Backend::new(crate::daemon::local_settings(&patient.folder, &loaded.config)?)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // This process is not in the daemon's cgroup, so it cannot tell about limits.
    Ok((runtime.block_on(backend.probe()).sandbox, true))
}

pub(super) fn sandbox(patient: &Patient, loaded: &Loaded) -> Vec<Finding> {
    let pools = &loaded.config.pools;
    let (works, limits_cpus) =
        probe(patient, loaded).unwrap_or_else(|error| (Err(format!("{error:#}")), true));
    let broken = works.as_ref().err().filter(|_| pools.iter().any(|pool| pool.is_sandboxed())).map(|cause| {
        Finding::failed(
            format!("pools that need one take no guests: {cause}"),
            "remove that cause, and run `intertie restart`",
        )
    });
    let open = pools.iter().filter(|pool| pool.isolation() == crate::config::Isolation::None).map(|pool| {
        let finding = format!(
            "jobs in the pool {} are not isolated, and can read the site's keys",
            pool.name.get_ref().0
        );
        Finding::warning(
            finding,
            "set its `isolation = \"sandbox\"`, unless you trust every user and partner",
        )
    });
    let remedy = loaded.batch.kind.cpu_limit_remedy.filter(|_| !limits_cpus && !pools.is_empty());
    let unlimited =
        remedy.map(|remedy| Finding::warning("jobs can use more CPUs than they have booked", remedy));
    let well = if works.is_ok() {
        "a trial job on this machine could not reach the keys, the store or the API"
    } else {
        "no pool needs one"
    };
    Finding::all_or(broken.into_iter().chain(open), well).into_iter().chain(unlimited).collect()
}

pub(super) fn users(patient: &Patient) -> Finding {
    let is_able = match &patient.status {
        Some(status) => status.home_bound_problem.is_none(),
        None => intertie_runner::deputy::check_service(patient.folder.path()).is_ok(),
    };
    if is_able {
        return Finding::ok("the site can run scripts as their users, and deliver their results");
    }
    Finding::warning(
        "the daemon is not root and no deputy runs, so other users cannot run home-bound jobs, and must fetch their results",
        "if the site has other users, run `intertie deputy` as root; the Debian package has `intertie-deputy.service` for it",
    )
}
