//! Brings the image of an executor into its user's cache.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use intertie_images::Origin;
use intertie_runner::deputy::Proxy;

use super::errands::{call, proxy_of, receive_tree};
use crate::api::access::Caller;
use crate::daemon::Daemon;
use crate::screen::clipped;
use crate::tes::Owner;
use crate::tes::staging::{ImageFacts, ImageName, Staging};

/// For so long a name stands for the same image, so that the tasks of a scatter ask its registry only once.
const FRESH_FOR: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 4096;
const NOBODY: u32 = 65534;

#[derive(Clone)]
pub(super) struct Pulled {
    pub(super) facts: ImageFacts,
    pub(super) tree: String,
    at: Instant,
}

/// By the user, the mandate or the account with which it was read, and the name. One task pulls while the others wait.
type Slot = Arc<tokio::sync::Mutex<Option<Pulled>>>;
type Key = (String, (u32, Option<PathBuf>), String);
static PULLED: Mutex<BTreeMap<Key, Slot>> = Mutex::new(BTreeMap::new());

/// Refuses an image that this owner may not name. It gives the path of one that is a file, which is yet to be checked.
pub(super) fn permit(daemon: &Daemon, owner: &Owner, typed: &str) -> Result<Option<PathBuf>> {
    let judge = || match Origin::of(typed)? {
        Origin::Path(path) => {
            ensure!(path.is_absolute(), "its path must be absolute");
            Ok(Some(path))
        }
        Origin::Registry(host) => {
            let is_listed = daemon
                .loaded()
                .config
                .tes
                .registries
                .iter()
                .any(|one| one.trim().eq_ignore_ascii_case(&host));
            ensure!(
                is_listed || proxy_of(daemon, owner).is_some(),
                "the site cannot pull it as you, and its admin has not named {host} in `registries` under [tes]"
            );
            Ok(None)
        }
    };
    judge().with_context(|| format!("the image {:?}", clipped(typed)))
}

pub(super) async fn pull(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    owner: &Owner,
    typed: &str,
) -> Result<Pulled> {
    permit(daemon, owner, typed)?;
    let (own, daemons) = (proxy_of(daemon, owner), rustix::process::geteuid());
    let name = ImageName { typed: typed.into(), is_own: own.is_some() };
    let uid = if daemons.is_root() { NOBODY } else { daemons.as_raw() };
    let proxy = own.unwrap_or(Proxy { site: daemon.folder.path().into(), uid, mandate: None });
    let slot = {
        let mut all = PULLED.lock().expect("a panic ends the process");
        if all.len() >= MOST_REMEMBERED {
            all.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        let reader = (if name.is_own { proxy.uid } else { NOBODY }, proxy.mandate.clone());
        all.entry((caller.user.clone(), reader, typed.into())).or_default().clone()
    };
    let pull = async {
        let mut slot = slot.lock().await;
        let is_cached = |known: &Pulled| {
            known.tree.parse().is_ok_and(|tree| daemon.shelf_of(&caller.user).renew(tree).is_some())
        };
        let known = slot.clone().filter(is_cached);
        if let Some(fresh) = known.as_ref().filter(|known| known.at.elapsed() < FRESH_FOR) {
            return Ok(fresh.clone());
        }
        let facts: ImageFacts = call(proxy.clone(), Staging::Find(name.clone()), vec![]).await?;
        let most = daemon.loaded().config.files.input_limit().saturating_mul(2);
        let tree = match known.filter(|known| known.facts.id == facts.id) {
            Some(known) => known.tree,
            None => {
                receive_tree(daemon, caller, proxy, Staging::SendImage { name, id: facts.id, most }).await?
            }
        };
        anyhow::Ok(slot.insert(Pulled { facts, tree, at: Instant::now() }).clone())
    };
    pull.await.with_context(|| format!("the image {:?}", clipped(typed)))
}
