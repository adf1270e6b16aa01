//! The modules that this site and its partners share.

use axum::Json;
use intertie_api_types::modules::{ModulesView, PoolModules, Withheld};
use intertie_core::Site;
use intertie_protocol::Modules;

use super::access::Who;
use super::{Answer, State};
use crate::tokens::Right;

pub(super) async fn list(daemon: State, caller: Who) -> Answer<ModulesView> {
    caller.may(Right::Read).or_else(|_| caller.may(Right::Create))?;
    let pools = |site: &Site| {
        let view = |id, list: &Modules| PoolModules {
            site: site.name_of(id),
            pool: list.pool.to_string(),
            names: list.names.clone(),
        };
        site.modules()
            .into_iter()
            .flat_map(|(id, lists)| lists.iter().map(move |list| view(id, list)))
            .collect()
    };
    let loaded = daemon.loaded();
    let withheld = loaded.config.withheld_modules().filter(|_| caller.is_admin);
    let withheld = withheld
        .map(|(name, folder)| Withheld { name: name.clone(), folder: folder.display().to_string() })
        .collect();
    Ok(Json(ModulesView { pools: daemon.engine.query(pools).await, withheld }))
}
