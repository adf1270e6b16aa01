//! From what a caller asks for to a request, which is then submitted or explained.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::component;
use intertie_api_types::component::{Component, Model};
use intertie_api_types::jobs::{Bound, JobView, MOST_IN_BATCH, NewJob, SeenAs, Signal, Submitted};
use intertie_api_types::site::VerdictView;
use intertie_core::{
    ArraySpec, ArraySubmission, Binding, CoallocationSpec, Job, Personal, Rejection, Request, Site,
    Submission, Verdict, command,
};
use intertie_host::clock::now;
use intertie_host::random;
use intertie_policy::Traits;
use intertie_protocol::{
    Blob, Extra, InputTree, JobId, Outlook, Refusal, RuleName, SiteId, Span, SubmitFolder, Task, Time, VoId,
    Warning,
};
use intertie_runner::selection::is_pattern;

use super::access::{Caller, Who, token_refused};
use super::dependencies::{self, Named};
use super::finding::find;
use super::jobs::look;
use super::naming::{group_named, path_in, site_named, vo_named};
use super::personal::{self, acting_for};
use super::{Answer, Failure, Given, State, arrays, cache};
use crate::daemon::{Daemon, answers};
use crate::tokens::{Bearer, Right};

const PARTNERS_ANSWER_WITHIN: Duration = Duration::from_secs(3);

fn uploaded(daemon: &Daemon, hash: &str) -> Result<Blob, Failure> {
    let hash = hash.parse().map_err(Failure::invalid)?;
    let size = daemon.files.take_upload(daemon.net.id(), hash);
    Ok(Blob {
        hash,
        size: size.map_err(|_| Failure::missing("those inputs are not here; upload them again"))?,
    })
}

/// The issuer says which VO. It may serve others too, so only the token's groups under that VO's name count.
fn group_by_token(site: &Site, token: &Bearer, typed: Option<&str>) -> Result<(VoId, String), Failure> {
    let charter = vo_named(site, &token.vo)?;
    let within = |group: &String| {
        let mut names = group.trim_start_matches('/').split('/');
        names.next().filter(|top| charter.name.matches(top)).and_then(|_| path_in(charter, names).ok())
    };
    let beneath = token.groups.iter().filter_map(within);
    let allowed: Vec<_> =
        beneath.chain(token.groups.is_empty().then(|| charter.groups[0].path.clone())).collect();
    let group = match typed.map(|typed| group_named(site, typed)).transpose()? {
        Some((named, path)) => Some(path).filter(|path| named.vo() == charter.vo() && allowed.contains(path)),
        None => allowed.iter().find(|path| charter.find(path).is_some()).cloned(),
    };
    let cause = || match allowed.is_empty() {
        true => format!("none of its groups is under /{}", charter.name),
        false => format!("it is good only for {}, of the groups that the VO has", allowed.join(", ")),
    };
    Ok((charter.vo(), group.ok_or_else(|| token_refused(StatusCode::FORBIDDEN, &cause()))?))
}

fn parts(job: &NewJob) -> Result<Vec<Component>, Failure> {
    let plain = Component {
        cpus: job.cpus,
        nodes: job.nodes,
        memory_bytes: job.memory_bytes,
        gpus: job.gpus,
        ..Component::default()
    };
    match job.parts.len() {
        0 => Ok(vec![plain]),
        _ if plain != Component::default() => {
            Err(Failure::invalid("give `parts`, or `cpus`, `nodes`, `memory_bytes` and `gpus`, but not both"))
        }
        1..=Task::MOST_PARTS => Ok(job.parts.clone()),
        _ => Err(Failure::invalid("a job has at most 128 parts")),
    }
}

/// `job.reservation` is a whole id by now.
fn coallocation_of(site: &Site, job: &NewJob) -> Result<Option<Box<CoallocationSpec>>, Failure> {
    let parts = parts(job)?;
    let is_fixed = parts.len() > 1 || parts[0].at.is_some();
    if !job.split && (job.exchange_bytes.is_some() || parts.iter().any(|part| part.at.is_some())) {
        return Err(Failure::invalid("--exchange, and a part's own site, need --split"));
    }
    let fixed = |part: &Component| {
        Ok((part.demand(), part.at.as_deref().map(|name| site_named(site, name)).transpose()?))
    };
    let coallocation = CoallocationSpec {
        is_split: job.split,
        parts: parts.iter().filter(|_| job.split && is_fixed).map(fixed).collect::<Result<_, _>>()?,
        exchange: job.exchange_bytes.unwrap_or(0),
        within: job.reservation.as_deref().map(str::parse).transpose().map_err(Failure::invalid)?,
        is_elastic: job.reservation.is_some() && job.time_s.is_none(),
        ..CoallocationSpec::default()
    };
    Ok((coallocation != CoallocationSpec::default()).then(|| coallocation.into()))
}

fn extras(job: &NewJob) -> Result<Vec<Extra>, Failure> {
    let folder = job.seen_as.clone().map(|SeenAs { path, home, is_needed, umask }| {
        Extra::Folder(SubmitFolder { path, home, is_named: is_needed, umask })
    });
    let signal = job.signal.clone().map(|Signal { number, before_s, to_command }| {
        Extra::Signal(Warning {
            signal: number,
            before: Span::seconds(before_s.into()),
            is_for_script: to_command,
        })
    });
    let has_patterns = job.outputs.iter().any(|output| is_pattern(output));
    let flags = [
        (job.has_links, Extra::Links),
        (has_patterns, Extra::Patterns),
        (job.stdin, Extra::Stdin),
        (job.terminal, Extra::Terminal),
    ];
    let flags = flags.into_iter().filter_map(|(is_set, extra)| is_set.then_some(extra));
    let variables = job.env_bytes.iter().cloned().map(|(name, value)| Extra::Variable(name, value));
    let modules = (!job.modules.is_empty()).then(|| Extra::Modules(job.modules.clone()));
    let software =
        cache::mounts_of(job)?.into_iter().chain(modules).chain(job.places.clone().map(Extra::Places));
    Ok(folder.into_iter().chain(flags).chain(signal).chain(variables).chain(software).collect())
}

fn begin(text: &str) -> Result<Time, Failure> {
    let time =
        text.parse::<jiff::Timestamp>().map_err(|error| Failure::invalid(format!("`begin`: {error}")))?;
    let time = Time(time.as_millisecond().try_into().unwrap_or(0));
    if time > now() + Span::LONGEST {
        return Err(Failure::invalid("a job's begin time may lie at most 3650d ahead"));
    }
    Ok(time)
}

pub(super) fn request(
    site: &Site,
    caller: &Caller,
    job: &NewJob,
    inputs: Option<Blob>,
) -> Result<Request, Failure> {
    let coallocation = coallocation_of(site, job)?;
    let around = coallocation.as_ref().and_then(|coallocation| site.job(coallocation.within?));
    let usual = around.iter().flat_map(Job::parts).map(|part| part.end - part.start).max();
    let (vo, group) = match (&caller.token, job.vo.as_deref()) {
        (None, None) if let Some(Job { request, .. }) = around => (request.vo, request.group),
        (Some(token), typed) => group_by_token(site, token, typed)?,
        (None, typed) => group_named(site, typed.unwrap_or(&site.own_vo().to_string()))
            .map(|(charter, path)| (charter.vo(), path))?,
    };
    let at = job.at.as_deref().map(|name| site_named(site, name)).transpose()?;
    let is_home_bound = job.bound != Bound::Portable;
    if is_home_bound && (job.split || at.is_some_and(|at| at != site.id())) {
        return Err(Failure::invalid(
            "a job with --home runs at this site alone, so it takes neither --split nor --at PARTNER",
        ));
    }
    if is_home_bound && job.disk_bytes.is_some() {
        return Err(Failure::invalid(
            "--disk is for a portable job, and this one is home-bound and writes in your own folders; remove it, or add --portable",
        ));
    }
    if is_home_bound
        && (!job.with.is_empty()
            || job.image.is_some()
            || job.input_tree.is_some()
            || !job.modules.is_empty())
    {
        return Err(Failure::invalid("`with`, `image`, `input_tree` and `modules` are for a portable job"));
    }
    if job.terminal && (is_home_bound || !job.stdin || job.split) {
        return Err(Failure::invalid(
            "a terminal is for a portable job that has `stdin` and is not split; beside Slurm, `srun --pty` gives one at home",
        ));
    }
    if job.image.is_some() && !job.modules.is_empty() {
        return Err(Failure::invalid(
            "a job with `image` does not see its host's system, and so cannot have `modules`",
        ));
    }
    let has_gpus = |part: &Component| part.gpus.max(part.node_gpus) > Some(0);
    if job.image.is_some() && parts(job)?.iter().any(has_gpus) {
        return Err(Failure::invalid(
            "a job with --image cannot have GPUs, since the image would lack the host's driver; bring a conda environment with --with",
        ));
    }
    // Slurm gives a script its partition's time limit, and the site must not end the job before that.
    let longest =
        site.config().pools.iter().map(|pool| pool.longest).min().filter(|_| job.bound == Bound::Slurm);

    Ok(Request {
        user: caller.user.clone(),
        vo,
        group,
        by_token: caller.token.is_some(),
        confined: !caller.is_admin,
        name: job.name.clone(),
        demand: component::demand(&parts(job)?),
        traits: Traits { attributes: job.constraint.clone(), speeds: job.cpu_mhz.clone(), firm: job.firm },
        deliveries: job.deliveries.clone(),
        duration: job.time_s.map(Span::seconds).or(usual).or(longest).unwrap_or(site.config().default_time),
        at: if is_home_bound { Some(site.id()) } else { at },
        transit: job.transit,
        top_price: job.max_price,
        rerun: job.rerun,
        inputs,
        coallocation,
        is_isolated: !is_home_bound && !job.command.is_empty(),
        features: Extra::features(&extras(job)?),
        number: job.number,
        begin: job.begin.as_deref().map(begin).transpose()?,
        hold: job.hold,
        personal: None,
        disk: job.disk_bytes,
        dependency: None,
        trees: vec![],
        input_tree: None,
        modules: job.modules.clone(),
        // A home-bound job has its machine's network anyway.
        has_outbound: job.internet && !is_home_bound,
    })
}

const REFUSED: &str = "no site can take this job";
const REFUSED_AT_HOME: &str = "this site cannot take the job, and it is bound to this site; to let it run at a partner, \
    add `#INTERTIE --portable` to the script or --portable to the command";

/// A job of which all that needs no site has been checked.
#[derive(Clone)]
struct Prepared {
    job: NewJob,
    inputs: Option<Blob>,
    trees: Vec<Blob>,
    input_tree: Option<InputTree>,
    personal: Option<Box<Personal>>,
    dependency: Option<Named>,
    /// An array, with its lines.
    array: Option<(ArraySpec, Arc<Vec<String>>)>,
}

pub(super) fn rejected(site: &Site, rejection: Rejection, refused: &str) -> Failure {
    match rejection {
        Rejection::Invalid(cause) => Failure::invalid(cause),
        Rejection::KeyReused(other) => {
            let differs = "whose flags, command or inputs (their times too) differ";
            Failure::refused(
                format!(
                    "the key belongs to a different job, {}, {differs}; choose another key",
                    other.short()
                ),
                vec![],
            )
        }
        Rejection::Refused(refusals)
            if refusals.iter().any(|(_, refusal)| refusal.rule == RuleName::JobDependency) =>
        {
            Failure::refused_by(site, "the job could never start", refusals)
        }
        // A quota holds at every site, so it would not help to make the job portable.
        Rejection::Refused(refusals)
            if refusals.iter().any(|(_, refusal)| refusal.rule.starts_with("quota.")) =>
        {
            Failure::refused_by(site, REFUSED, refusals)
        }
        Rejection::Refused(refusals) => Failure::refused_by(site, refused, refusals),
    }
}

fn with_whole_ids(daemon: &Daemon, caller: &Caller, job: NewJob) -> Result<NewJob, Failure> {
    let id = job
        .reservation
        .as_deref()
        .map(|typed| super::reservations::find(daemon, caller, typed))
        .transpose()?;
    Ok(NewJob { reservation: id.map(|id| id.to_string()), ..job })
}

fn prepare(
    daemon: &Daemon,
    caller: &Caller,
    job: NewJob,
    acting: &OnceCell<Result<u32, String>>,
) -> Result<Prepared, Failure> {
    caller.may(Right::Create)?;
    if job.input_bytes.is_some() {
        return Err(Failure::invalid("`input_bytes` is for a dry run; upload the inputs, and give `inputs`"));
    }
    let (kept, most) = (daemon.files.kept_for(&caller.user).1, daemon.loaded().config.limits.user_results.0);
    if kept > most.0 {
        let reason = format!(
            "the site keeps more than its `user_results` of {most} for you; delete some with `intertie job delete`"
        );
        return Err(Failure::refusal(
            daemon.net.name().to_string(),
            intertie_protocol::Refusal::later(RuleName::FilesUser, reason, None),
        ));
    }
    let inputs = job.inputs.as_deref().map(|hash| uploaded(daemon, hash)).transpose()?;
    let (trees, input_tree) =
        (cache::trees_of(daemon, caller, &job)?, cache::input_tree_of(daemon, caller, &job)?);
    let personal =
        personal::of(daemon, &job, &mut || acting.get_or_init(|| acting_for(daemon, caller)).clone())?;
    let job = NewJob { key: Some(job.key.clone().unwrap_or_else(|| hex::encode(random::<16>()))), ..job };
    let array = |asked| {
        Ok::<_, Failure>((arrays::spec_of(caller, &job, asked)?, arrays::lines_of(daemon, asked)?.into()))
    };
    let (array, dependency) =
        (job.array.as_ref().map(array).transpose()?, dependencies::named(daemon, caller, &job)?);
    Ok(Prepared {
        job: with_whole_ids(daemon, caller, job)?,
        inputs,
        trees,
        input_tree,
        personal,
        dependency,
        array,
    })
}

fn enter(
    site: &mut Site,
    caller: &Caller,
    Prepared { job, inputs, trees, input_tree, mut personal, dependency, array }: Prepared,
) -> Result<JobId, Failure> {
    if let Some(personal) = personal.as_mut().filter(|_| job.slurm_singleton) {
        personal.after.scripts.extend(site.waiting_namesakes(&caller.user, &job.name, personal.slurm_id));
    }
    let (parts, extras) = (parts(&job)?, extras(&job)?);
    let refused = if job.bound == Bound::Portable { REFUSED } else { REFUSED_AT_HOME };
    let binding = personal.as_ref().map_or(Binding::Portable, |personal| personal.binding);
    let dependency = dependency.map(|named| named.into_dependency(site, binding)).transpose()?;
    let submission = Submission {
        request: Request { personal, dependency, trees, input_tree, ..request(site, caller, &job, inputs)? },
        key: job.key.unwrap_or_default(),
        task: Task {
            salt: random(),
            command: job.command,
            env: job.env.into_iter().collect(),
            outputs: job.outputs,
            parts: parts.iter().filter(|_| job.slurm_variables).map(Component::ranks).collect(),
            is_virtual: parts.iter().any(|part| part.model == Some(Model::Virtual)),
            extras,
        },
    };
    let entered = match array {
        Some((spec, lines)) => {
            site.execute(now(), ArraySubmission { submission, spec, lines: Arc::unwrap_or_clone(lines) })
        }
        None => site.execute(now(), submission),
    };
    entered.map_err(|rejection| rejected(site, rejection, refused))
}

/// The jobs of a batch are mostly alike, so the first and the last stand for all.
async fn ask_batch_system(daemon: &Daemon, caller: &Caller, jobs: &[Prepared]) {
    let ends = jobs.first().into_iter().chain(jobs.iter().skip(1).last());
    let (caller, jobs): (_, Vec<_>) = (caller.clone(), ends.cloned().collect());
    let requests = move |site: &mut Site| {
        let of = |Prepared { job, inputs, personal, .. }| {
            Some(Request { personal, ..request(site, &caller, &job, inputs).ok()? })
        };
        jobs.into_iter().filter_map(of).collect()
    };
    daemon.prepare_verdicts(requests).await;
}

pub(super) async fn submit(daemon: State, caller: Who, Given(job): Given<NewJob>) -> Answer<JobView> {
    let job = prepare(&daemon, &caller, job, &OnceCell::new())?;
    ask_batch_system(&daemon, &caller, std::slice::from_ref(&job)).await;
    let has_deed = job.job.at_end;
    let id = daemon.engine.call(move |site| enter(site, &caller, job)).await?;
    if has_deed {
        daemon.await_end_of(id).await.map_err(Failure::failed)?;
    }
    look(&daemon, id).await
}

pub(super) async fn submit_batch(
    daemon: State,
    caller: Who,
    Given(jobs): Given<Vec<NewJob>>,
) -> Answer<Submitted> {
    if jobs.len() > MOST_IN_BATCH {
        return Err(Failure::invalid(format!("a batch has at most {MOST_IN_BATCH} jobs")));
    }
    if jobs.iter().any(|job| job.at_end) {
        return Err(Failure::invalid("a job with `at_end` cannot be part of a batch"));
    }
    let jobs = {
        let acting = OnceCell::new();
        jobs.into_iter().map(|job| prepare(&daemon, &caller, job, &acting)).collect::<Result<Vec<_>, _>>()?
    };
    ask_batch_system(&daemon, &caller, &jobs).await;
    let enter_all = move |site: &mut Site| {
        let mut ids = Vec::new();
        let entered =
            jobs.into_iter().try_for_each(|job| enter(site, &caller, job).map(|id| ids.push(id.to_string())));
        Submitted { ids, error: entered.err().map(|failure| failure.1) }
    };
    Ok(Json(daemon.engine.call(enter_all).await))
}

pub(super) async fn dry_run(
    daemon: State,
    caller: Who,
    Given(job): Given<NewJob>,
) -> Answer<Vec<VerdictView>> {
    caller.may(Right::Create)?;
    let inputs = job.input_bytes.map(|size| Blob { hash: intertie_protocol::Hash([0; 32]), size });
    let job = with_whole_ids(&daemon, &caller, job)?;
    let binding = if job.bound == Bound::Portable { Binding::Portable } else { Binding::Home };
    let personal =
        Some(Personal { uid: acting_for(&daemon, &caller).ok(), binding, ..Personal::default() }.into());
    let request = daemon.engine.query(move |site| request(site, &caller, &job, inputs)).await?;
    let request = Request { personal, ..request };
    let asked = request.clone();
    daemon.prepare_verdicts(|_| vec![asked]).await;
    if request.coallocation.is_some() {
        return super::availability::explain(&daemon, request).await;
    }
    let ask = move |site: &mut Site| {
        site.execute(now(), command::Explain(request)).map_err(|rejection| rejected(site, rejection, REFUSED))
    };
    gather(&daemon, ask).await
}

pub(super) async fn explain(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
) -> Answer<Vec<VerdictView>> {
    let id = find(&daemon, &caller, Right::Read, &typed)?;
    gather(&daemon, move |site| Ok(site.execute(now(), command::ExplainJob(id)))).await
}

/// Waits for the partners, and keeps each site's best verdict.
async fn gather(
    daemon: &Daemon,
    ask: impl FnOnce(&mut Site) -> Result<Vec<(SiteId, Verdict)>, Failure> + Send + 'static,
) -> Answer<Vec<VerdictView>> {
    let notices = daemon.dispatcher.notices.subscribe();
    let verdicts = daemon.engine.call(ask).await?;
    let asked: Vec<_> = verdicts
        .iter()
        .filter_map(
            |(_, verdict)| {
                if let Verdict::Asked(partner, id) = verdict { Some((*partner, *id)) } else { None }
            },
        )
        .collect();
    let mut answers = answers(notices, &asked, PARTNERS_ANSWER_WITHIN).await.into_iter();
    let silent = || Some(Refusal::later(RuleName::SiteSilent, "it did not answer in time", None));
    let settle = |(site, verdict)| match verdict {
        Verdict::Known(refusal) => (site, site, refusal),
        Verdict::Asked(partner, _) => {
            (site, partner, answers.next().flatten().map_or_else(silent, Result::err))
        }
    };
    let mut verdicts: Vec<(SiteId, SiteId, Option<Refusal>)> = verdicts.into_iter().map(settle).collect();
    verdicts.sort_by_key(|(site, _, refusal)| {
        let wait = refusal.as_ref().map(|refusal| match refusal.outlook {
            Outlook::Later(start) => (false, start.is_none(), start),
            Outlook::Never => (true, true, None),
        });
        (*site, wait)
    });
    verdicts.dedup_by_key(|(site, ..)| *site);
    let name = move |site: &Site| {
        verdicts.sort_by_cached_key(|(id, ..)| (*id != site.id(), site.name_of(*id)));
        let view = |(id, asked, refusal): (_, _, Option<Refusal>)| {
            let refusal =
                refusal.map(|refusal| if asked == id { refusal } else { refusal.at(&site.name_of(asked)) });
            VerdictView::of(site.name_of(id), refusal, now())
        };
        verdicts.into_iter().map(view).collect()
    };
    Ok(Json(daemon.engine.query(name).await))
}
