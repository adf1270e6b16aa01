//! Uploading trees, and looking at or trimming the cache. A user sees only their own trees.

use std::io::{self, ErrorKind};

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::cache::{CacheView, NewImage, TreeUploaded, TreeView, Trimming, With};
use intertie_api_types::jobs::NewJob;
use intertie_core::Site;
use intertie_host::disk::{self, Whose};
use intertie_protocol::{Blob, Extra, Image, InputTree, Mount, Size, Time};
use intertie_trees::{Arrival, Held};
use tokio::io::AsyncReadExt;

use super::access::{Caller, Who};
use super::openapi::Upload;
use super::{Answer, Failure, Given, State};
use crate::daemon::Daemon;
use crate::daemon::bridge::reading;
use crate::daemon::cache::{InUse, is_fresh};
use crate::tokens::Right;

pub(super) fn mounts_of(job: &NewJob) -> Result<Vec<Extra>, Failure> {
    let mount = |with: &With| {
        Ok(Extra::With(Mount { tree: with.tree.parse().map_err(Failure::invalid)?, path: with.path.clone() }))
    };
    let image = job.image.clone().map(|NewImage { tree, name, folder }| {
        Ok(Extra::Image(Image { tree: tree.parse().map_err(Failure::invalid)?, name, folder }))
    });
    job.with.iter().map(mount).chain(image).collect()
}

fn renewed(daemon: &Daemon, caller: &Caller, named: &str) -> Result<Blob, Failure> {
    let tree = daemon.shelf_of(&caller.user).renew(named.parse().map_err(Failure::invalid)?);
    tree.ok_or_else(|| Failure::missing("you have no such tree here; upload it again"))
}

pub(super) async fn renew(daemon: State, caller: Who, Path(named): Path<String>) -> Answer<TreeUploaded> {
    caller.may(Right::Create)?;
    Ok(Json(TreeUploaded { tree: renewed(&daemon, &caller, &named)?.hash.to_string(), wanted: None }))
}

/// An array's tasks share a tree of inputs that is larger than this. Any other job has a copy, which behaves exactly as an
/// ordinary folder does.
const SHARED_ABOVE: u64 = 8 << 20;

pub(super) fn input_tree_of(
    daemon: &Daemon,
    caller: &Caller,
    job: &NewJob,
) -> Result<Option<InputTree>, Failure> {
    let tree = job.input_tree.as_ref().map(|named| renewed(daemon, caller, named)).transpose()?;
    Ok(tree.map(|tree| InputTree { tree, is_shared: job.array.is_some() && tree.size > SHARED_ABOVE }))
}

/// The trees that a job sees read-only, each once.
pub(super) fn trees_of(daemon: &Daemon, caller: &Caller, job: &NewJob) -> Result<Vec<Blob>, Failure> {
    if job.with.len() + job.image.iter().len() > Mount::MOST {
        return Err(Failure::invalid(format!("a job has at most {} folders from --with", Mount::MOST)));
    }
    let mut trees = Vec::new();
    for named in job.with.iter().map(|with| &with.tree).chain(job.image.iter().map(|image| &image.tree)) {
        let tree = renewed(daemon, caller, named)?;
        trees.extend((!trees.contains(&tree)).then_some(tree));
    }
    Ok(trees)
}

pub(super) async fn upload(daemon: State, caller: Who, Upload(body): Upload) -> Answer<TreeUploaded> {
    caller.may(Right::Create)?;
    let config = &daemon.loaded().config;
    let (limit, in_all) = (config.files.input_limit(), config.limits.user_inputs.0.0);
    let (shelf, in_use) = (daemon.shelf_of(&caller.user), daemon.engine.query(InUse::at).await);
    let (mut body, archives) = (super::reader(body), daemon.files.kept_for(&caller.user).0);
    let receive = move |from: &mut io::BufReader<_>| {
        let admit = |tree: Blob| {
            let others = shelf.list().into_iter().filter(|held| held.tree.hash != tree.hash);
            let kept: u64 =
                others.filter(|held| in_use.has(held) || is_fresh(held)).map(|held| held.tree.size).sum();
            let why = match Size::roughly(tree.size) {
                size if tree.size > limit => {
                    format!("it takes {size}, and the site's `input_limit` is {}", Size(limit))
                }
                _ if kept + archives + tree.size > in_all => format!(
                    "with it, your inputs here would exceed the site's `user_inputs` of {}; `intertie cache trim` makes room",
                    Size(in_all)
                ),
                _ => return Ok(()),
            };
            Err(io::Error::new(ErrorKind::FileTooLarge, why))
        };
        match shelf.receive(from, (limit, Whose::Arriving), admit)? {
            Arrival::Held(tree) => Ok((tree, None)),
            Arrival::Partial(draft) => Ok((draft.tree(), draft.fill(from)?.err())),
        }
    };
    let received = reading(&mut body, receive).await;
    // A client that is cut off while it sends never reads the answer.
    tokio::io::copy(&mut body.take(limit), &mut tokio::io::sink()).await.ok();
    let (tree, wanted) = received.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", error.to_string()),
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => Failure::invalid(format!("the upload is no tree: {error}")),
        _ if disk::is_full(&error) => Failure::refused(
            format!("the site has no room for it: {error}; `intertie cache trim` and `intertie job delete` make some"),
            vec![],
        ),
        _ => Failure::failed(format!("it could not be stored: {error}")),
    })?;
    Ok(Json(TreeUploaded { tree: tree.hash.to_string(), wanted: wanted.map(|wanted| hex::encode(wanted.0)) }))
}

async fn visible(daemon: &Daemon, caller: &Caller) -> Result<Vec<Held>, Failure> {
    let (cache, shelf) = (daemon.cache.clone(), (!caller.is_admin).then(|| daemon.shelf_of(&caller.user)));
    let list = move || shelf.map_or_else(|| cache.list(), |shelf| shelf.list());
    let mut trees = tokio::task::spawn_blocking(list).await.map_err(Failure::failed)?;
    trees.sort_by_key(|held| held.used);
    Ok(trees)
}

pub(super) async fn show(daemon: State, caller: Who) -> Answer<CacheView> {
    caller.may(Right::Read)?;
    let (trees, limit_bytes) = (visible(&daemon, &caller).await?, daemon.loaded().config.files.cache_limit());
    let views = move |site: &Site| {
        let in_use = InUse::at(site);
        let view = |held: &Held| TreeView {
            id: held.tree.hash.to_string(),
            site: site.name_of(held.owner.home),
            user: held.owner.user.clone(),
            bytes: held.tree.size,
            used:
                Time(held.used.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
                    .to_string(),
            in_use: in_use.has(held),
            whole: !held.is_draft,
        };
        trees.iter().map(view).collect()
    };
    Ok(Json(CacheView { limit_bytes, trees: daemon.engine.query(views).await }))
}

pub(super) async fn trim(daemon: State, caller: Who, Given(asked): Given<Trimming>) -> Answer<CacheView> {
    caller.may(Right::Cancel)?;
    let trimmed = daemon.trim_cache(visible(&daemon, &caller).await?, asked.to_bytes, |_| false).await;
    trimmed.map_err(|error| Failure::failed(format!("the cache could not be trimmed: {error}")))?;
    show(daemon, caller).await
}
