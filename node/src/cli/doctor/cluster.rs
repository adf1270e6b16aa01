//! The batch system: whether the pools agree with its nodes, and whether a real job runs in each.

use std::collections::BTreeSet;

use intertie_api_types::trials::{TrialResult, TrialView};
use intertie_backend::{Access, Found};
use intertie_protocol::{Amount, Size};
use intertie_slurm_syntax::hostlist;

use super::{Finding, Patient, State};
use crate::config::{Loaded, Nodes, PoolConfig, Roster};

pub(super) fn batch_system(patient: &Patient, loaded: &Loaded) -> Vec<Finding> {
    let Some(Access { status_command: tool, .. }) = loaded.batch.kind.batch_system else {
        return vec![Finding::ok("there is none: jobs run on this machine")];
    };
    let outage = patient.status.as_ref().and_then(|status| status.backend_problem.clone());
    let ask = || {
        intertie_backend::discover(loaded.batch.kind, loaded.batch.tools.clone())
            .map_err(|error| format!("{error:#}"))
    };
    let found = match outage.map_or_else(ask, Err) {
        Ok((found, _)) => found,
        Err(why) => {
            let remedy =
                format!("see that `{tool}` works for the daemon's user, and check `config` under [backend]");
            return vec![Finding::failed(format!("it does not answer: {why}"), remedy)];
        }
    };
    let nodes = Nodes::of(&found);
    let roster = Roster::read(patient.folder.path()).unwrap_or_default();
    let pools = loaded.with(roster.following(&loaded.written.pools, &found, false)).config.pools;
    let hosts: BTreeSet<_> = pools.iter().flat_map(PoolConfig::listed_hosts).collect();
    let unusable: Vec<_> = match &patient.status {
        Some(status) => status.pools.iter().filter_map(|pool| pool.unusable.clone()).collect(),
        None => {
            hosts.iter().filter(|host| !nodes.0.contains_key(*host)).map(|host| host.to_string()).collect()
        }
    };
    let unusable = (!unusable.is_empty()).then(|| {
        let finding = format!("these nodes are down, drained or unknown to it: {}", unusable.join(","));
        Finding::warning(finding, format!("look at them with `{tool}`, or mend the pool's `hosts`"))
    });
    let unpooled = hostlist::compress(nodes.0.keys().copied().filter(|host| !hosts.contains(host)));
    let unpooled = (!unpooled.is_empty()).then(|| {
        Finding::warning(
            format!("these nodes are in no pool, and so are not lent: {unpooled}"),
            "add a [[pool]] if they should be",
        )
    });
    let differences = loaded.written.pools.iter().flat_map(|pool| differences(pool, &nodes));
    Finding::all_or(
        unusable.into_iter().chain(differences).chain(unpooled),
        "it answers, and the pools agree with its nodes",
    )
}

/// Where a pool of `site.toml` claims what its nodes do not offer.
fn differences(pool: &PoolConfig, nodes: &Nodes) -> Vec<Finding> {
    let members = pool.listed_hosts().iter().filter_map(|host| nodes.find(pool, host));
    let (name, members, mut all): (_, Vec<_>, _) = (pool.name(), members.collect(), Vec::new());
    let offered = |node: &Found| {
        if node.is_memory_guessed { Amount { memory: pool.node().memory, ..node.size } } else { node.size }
    };
    if let Some(small) = members.iter().find(|node| !pool.node().within(offered(node))) {
        let finding = format!(
            "the pool {name} has {} a node, and jobs can have only {} of {}",
            pool.node(),
            offered(small),
            small.host
        );
        all.push(Finding::warning(
            finding,
            "lower the pool's `cpus`, `memory` or `gpus`; the site already uses no more than there is",
        ));
    }
    if let Some(node) = members.iter().find(|node| node.is_memory_guessed && pool.node().memory <= 1 << 20) {
        let finding = format!(
            "Slurm does not know the memory of {}, so {} is assumed",
            node.host,
            Size(node.size.memory)
        );
        all.push(Finding::warning(
            finding,
            format!("set `RealMemory` in slurm.conf, or the `memory` of the pool {name}"),
        ));
    }
    for kind in
        pool.attributes.iter().map(|one| &one.get_ref().0).filter(|one| one.as_str().starts_with("gpu."))
    {
        let lacks = |node: &&&Found| {
            node.partition.is_some() && !node.attributes.iter().any(|own| own.matches(kind.as_str()))
        };
        all.extend(members.iter().find(lacks).map(|node| {
            Finding::failed(
                format!("the pool {name} has the attribute {kind}, and {} has no such GPU", node.host),
                "mend its `attributes`",
            )
        }));
    }
    all
}

pub(super) fn trials(patient: &Patient, loaded: &Loaded) -> Vec<Finding> {
    let skipped =
        |why: &str, remedy: String| vec![Finding { state: State::Skipped, ..Finding::warning(why, remedy) }];
    let trials = match &patient.status {
        _ if !loaded.batch.kind.is_batch() => return vec![],
        None => return skipped("only the daemon can submit them", patient.folder.start_command()),
        Some(status) if status.backend_problem.is_some() => {
            return skipped("they need the batch system", "mend that first".into());
        }
        Some(_) => patient.client.post::<Vec<TrialView>>(&["trials"], &serde_json::json!({})),
    };
    let of = |TrialView { pool, result, reason, refused }| {
        let why = reason.unwrap_or_default();
        let own = match result {
            TrialResult::Ran => Finding::ok(format!("one has run in the pool {pool}")),
            TrialResult::Waited => Finding::warning(
                format!("none has run in the pool {pool}: {why}"),
                "run `intertie doctor` again when the pool has room",
            ),
            TrialResult::Failed => Finding::failed(
                format!("a job of one CPU cannot run in the pool {pool}: {why}"),
                remedy(&why),
            ),
        };
        let others = refused.into_iter().map(move |one| {
            Finding::failed(
                format!("in the pool {pool}, no job of {} can run: {}", one.whose, one.reason),
                remedy(&one.reason),
            )
        });
        [own].into_iter().chain(others)
    };
    match trials {
        Ok(trials) => trials.into_iter().flat_map(of).collect(),
        Err(error) => vec![Finding::failed(format!("{error:#}"), "see the daemon's log")],
    }
}

fn remedy(words: &str) -> &'static str {
    match intertie_backend::slurm_words::is_about_association(words) {
        true => {
            "give the user that submits the job an association, as with `sacctmgr add user NAME account=ACCOUNT`"
        }
        false => "remove that cause, and run `intertie doctor` again",
    }
}
