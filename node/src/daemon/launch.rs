//! From a contract to what the backend needs to know of it.

use std::path::Path;
use std::sync::Arc;

use intertie_backend::{Booking, Placement, Start, Territory, Turn, User};
use intertie_core::{Binding, Cluster, Event, Launch, Request};
use intertie_host::disk::Whose;
use intertie_policy::{Slot, USUAL_NOTICE};
use intertie_protocol::{Blob, Extra, Fellow, Grade, Hash, Modules, Permit, Proposal, Ranks, Signed, Time};
use intertie_runner::order::{
    Allowance, AsUser, InputTree, KILL_GRACE, LONGEST_GRACE, Order, Surroundings, Tree,
};
use ipnet::Ipv4Net;

use super::Daemon;
use super::files::inputs_owner;
use super::hooks::{cluster_name, variables};
use crate::config::{Isolation, Loaded, ModulesConfig, PoolConfig};

fn booking(pool: Option<&PoolConfig>, proposal: &Proposal, slot: &Slot) -> Booking {
    // A job whose pool has left the config may still be running.
    let gone = || Territory {
        name: proposal.pool.clone(),
        node: proposal.shape.each,
        partition: None,
        hosts: vec![],
        longest: proposal.duration,
        is_opportunistic: false,
    };
    let pool = pool.map_or_else(gone, PoolConfig::territory);
    let hosts = slot.nodes.iter().filter_map(|node| pool.hosts.get(*node as usize)).cloned().collect();
    Booking {
        pool,
        shape: proposal.shape,
        hosts,
        nodes: slot.nodes.clone(),
        start: slot.start,
        end: slot.end,
    }
}

/// What a part of a split job is told of all its parts.
fn fellows(permit: &Permit) -> Vec<(String, String)> {
    let own = [("RANK", permit.rank as usize), ("PARTS", permit.fellows.len())];
    let own = own.map(|(name, value)| (format!("INTERTIE_{name}"), value.to_string()));
    let others = permit.fellows.iter().enumerate().flat_map(|(rank, Fellow { site, hosts, shape })| {
        let facts = [
            ("SITE", site.to_string()),
            ("HOSTS", hosts.clone()),
            ("CPUS", shape.total().cpus.to_string()),
            ("NODES", shape.nodes.to_string()),
        ];
        facts.map(|(name, value)| (format!("INTERTIE_PART_{rank}_{name}"), value))
    });
    own.into_iter().filter(|_| !permit.fellows.is_empty()).chain(others).collect()
}

/// If the machine's own addresses cannot be listed, all are closed.
async fn closed_networks(loaded: Arc<Loaded>) -> Vec<Ipv4Net> {
    let listed = tokio::task::spawn_blocking(move || loaded.config.closed_networks()).await;
    listed.map_err(Into::into).flatten().unwrap_or_else(|error| {
        tracing::warn!(
            "a job gets no outbound network, since this machine's addresses cannot be listed: {error}"
        );
        vec![Ipv4Net::default()]
    })
}

impl Daemon {
    pub(super) async fn reserve(&self, proposal: Signed<Proposal>, slot: Slot) {
        let loaded = self.loaded();
        let pool = loaded.config.pools.iter().find(|pool| pool.name.get_ref().0 == proposal.pool);
        let reserved = self.backend.reserve(proposal.tenancy(), booking(pool, &proposal, &slot)).await;
        let result = reserved.map_err(|error| format!("the batch system made no reservation: {error:#}"));
        self.engine.event(Event::Reserved(proposal.id(), result)).await;
    }

    /// The user whose rights a home job has, or under whose name it goes into the batch system. On the daemon's own
    /// machine a portable job needs neither, and one whose VO has an `account` goes in under that.
    fn user_of(&self, request: &Request, has_account: bool, loaded: &Loaded) -> Option<User> {
        let is_accounted = loaded.config.backend.kind().is_batch() && !has_account;
        let proxy = self.mandates.proxy(request)?;
        (is_accounted || request.binding() != Binding::Portable).then(|| User::behind(proxy))
    }

    async fn note_launch(&self, contract: Hash) {
        let (launches, store) = (self.launches.clone(), self.store.clone());
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || launches.note(&store, contract)).await {
            tracing::warn!("a restore would not find the job of contract {}: {error}", contract.short());
        }
    }

    pub(super) async fn launch(&self, launch: Launch, turn: Option<Turn>) {
        let start_by = launch.start_by();
        let Launch {
            proposal,
            permit,
            task,
            reservation,
            confined,
            account,
            leased,
            billing,
            slot,
            is_doubted,
            own,
        } = launch;
        tokio::time::sleep_until(self.launches_from).await;
        if is_doubted {
            self.backend.stop(proposal.id(), false).await;
        }
        let (contract, total) = (proposal.id(), proposal.shape.total());
        self.stay_alert(std::time::Duration::from_secs(5));
        if own.is_some() {
            self.note_launch(contract).await;
        }
        let work = proposal.work.expect("only jobs are launched");
        let loaded = self.loaded();
        let pool = loaded.config.pools.iter().find(|pool| pool.name.get_ref().0 == proposal.pool);
        let facts = [
            ("INTERTIE_JOB", proposal.job.to_string()),
            ("INTERTIE_CONTRACT", contract.to_string()),
            ("INTERTIE_ATTEMPT", proposal.attempt.to_string()),
            ("INTERTIE_SITE", self.net.name().to_string()),
            ("INTERTIE_GROUP", proposal.group.clone()),
            ("INTERTIE_CPUS", total.cpus.to_string()),
            ("INTERTIE_NODES", proposal.shape.nodes.to_string()),
            ("INTERTIE_MEMORY", total.memory.to_string()),
        ];
        let cluster = reservation
            .as_ref()
            .and_then(|reservation| Some((reservation.id, reservation.cluster.as_ref()?)));
        let facts = (facts.map(|(name, value)| (name.into(), value)).into_iter())
            .chain(fellows(&permit))
            .chain(cluster.into_iter().flat_map(|(id, cluster)| variables(id, cluster)));
        let isolation = pool.map_or(Isolation::Sandbox, PoolConfig::isolation);
        // A sandbox would keep a job from its other nodes.
        let is_one_machine = proposal.shape.nodes == 1 || !loaded.config.backend.kind().is_batch();
        let request = own.as_ref().map(|job| &job.request);
        let binding = request.map_or(Binding::Portable, |request| request.binding());
        let is_home_bound = binding != Binding::Portable;
        let user = request.and_then(|request| self.user_of(request, account.is_some(), &loaded));
        let can_be_sandboxed =
            is_one_machine && isolation != Isolation::None && self.abilities.sandbox.is_ok();
        let is_isolated = task.is_virtual || request.is_some_and(|request| request.is_isolated);
        // A job under its user's own name gains no right by being outside a sandbox, where it can reach its other nodes.
        let must_be_sandboxed =
            confined && isolation != Isolation::None && (user.is_none() || is_one_machine);
        let sandbox = !leased && !is_home_bound && (must_be_sandboxed || is_isolated && can_be_sandboxed);
        let inputs = match request.and_then(|request| request.mandate()).filter(|_| is_home_bound) {
            Some(mandate) => Some(self.mandates.path(mandate)),
            None => work.inputs.map(|inputs| {
                self.files.inputs(inputs_owner(proposal.signer(), proposal.path[0]), inputs.hash)
            }),
        };
        let number = request.and_then(|request| request.number);
        let tree = |blob: &Blob| {
            let shelf = self.cache.shelf(super::cache::owner_of(&proposal));
            shelf.renew(blob.hash);
            Tree { blob: *blob, path: shelf.tree(blob.hash).join(intertie_trees::ROOT) }
        };
        let wanted = Extra::modules(&task.extras);
        let is_shared =
            |names| Modules::first_lacking(&loaded.config.shared_modules(), &proposal.pool, names).is_none();
        let modules = wanted
            .filter(|names| is_shared(names))
            .and(loaded.config.modules.as_ref())
            .map(ModulesConfig::system);
        let outbound = match proposal.has_outbound {
            true => Some(closed_networks(loaded.clone()).await),
            false => None,
        };
        let mut order = Order {
            modules,
            outbound,
            yields: proposal.yields,
            input_tree: proposal
                .input_tree
                .map(|inputs| InputTree { tree: tree(&inputs.tree), is_shared: inputs.is_shared }),
            forbids_images: !loaded.config.sandbox.allows_images(),
            trees: proposal.trees.iter().map(tree).collect(),
            command: task.command.clone(),
            env: task.env.iter().cloned().chain(facts).collect(),
            inputs,
            outputs: task.outputs.clone(),
            output_limit: work.output_limit,
            amount: total,
            not_before: proposal.appointment.as_ref().map_or(Time(0), |_| proposal.not_before),
            start_by,
            is_networked: !permit.fellows.is_empty()
                && (!confined || pool.is_some_and(PoolConfig::is_networked)),
            cluster: cluster.map(|(id, Cluster { hooks, .. })| Surroundings {
                number: u32::from_be_bytes([0, id.0[0], id.0[1], id.0[2]]),
                netns: hooks.netns.then(|| Path::new("/run/netns").join(cluster_name(id))),
                scratch: hooks.scratch.as_ref().map(|all| all.join(cluster_name(id))),
            }),
            duration: proposal.duration,
            run_as: account,
            sandbox,
            parts: match task.parts[..] {
                [only] => vec![Ranks { nodes: proposal.shape.nodes, ..only }],
                _ => task.parts.clone(),
            },
            is_one_node: false,
            clock: intertie_host::clock::Anchor::present(),
            is_virtual: task.is_virtual,
            grace: KILL_GRACE,
            extras: task.extras.clone(),
            personal: user.as_ref().map(|user| AsUser { uid: user.uid, number, is_home_bound }),
            disk: Allowance {
                booked: proposal.disk,
                most: loaded.config.files.disk_limit.map(|size| size.0.0),
                whose: if own.is_some() { Whose::Home } else { Whose::Guest },
            },
        };
        // A job that has asked for an early warning needs that long to end. Its host waits only for a preemptible one's notice.
        if proposal.yields {
            order.grace = pool.map_or(USUAL_NOTICE, PoolConfig::notice);
        } else if let Some(warning) = order.warning().filter(|_| !proposal.preemptible) {
            order.grace = warning.before.clamp(KILL_GRACE, LONGEST_GRACE);
        }
        let personal = request.and_then(|request| request.personal.as_ref()).filter(|_| user.is_some());
        let vo = proposal.group.split('/').nth(1).unwrap_or_default();
        let placement = Placement {
            booking: booking(pool, &proposal, &slot),
            reservation: (proposal.grade == Grade::Firm)
                .then(|| reservation.as_ref().map_or(contract, |one| one.id)),
            is_leased: leased,
            gpu_kind: proposal.gpu_kind.clone(),
            billing,
            vo: vo.parse::<intertie_protocol::Name>().map_or("unknown".into(), |name| name.to_string()),
            options: personal.map(|personal| personal.batch_options.clone()).unwrap_or_default(),
            script: request.and_then(Request::slurm_id),
            // A batch system gets the job of a VO that has an account under that account's name.
            user: user.or_else(|| User::with_id(account.filter(|_| !leased)?.0)),
        };
        let engine = self.engine.clone();
        let tell = move |Start { at, number }| {
            let engine = engine.clone();
            tokio::spawn(async move {
                // Whoever sees the job running may look for files that are named after its number.
                if let Some(number) = number {
                    engine.event(Event::Numbered(contract, number)).await;
                }
                engine.event(Event::Started(contract, at)).await
            });
        };
        let outcome = tokio::select! {
            never = self.feed(contract, proposal.signer()), if order.has_stdin() => match never {},
            outcome = self.backend.run(contract, order.clone(), placement, turn, tell) => outcome,
        };
        tracing::info!(
            "contract {} for job {} ended: {:?} {:?}",
            contract.short(),
            proposal.job.short(),
            outcome.ending,
            outcome.note
        );
        self.engine.event(Event::Ended(contract, outcome)).await;
    }
}
