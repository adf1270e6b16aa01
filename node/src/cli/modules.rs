//! `intertie modules`.

use anyhow::Result;
use intertie_api_types::modules::{ModulesView, PoolModules};

use super::client::Client;
use crate::screen::{Screen, table};

fn listing(modules: &ModulesView) -> String {
    let rows = |pool: &PoolModules| {
        let row = |name: &String| vec![name.clone(), pool.site.clone(), pool.pool.clone()];
        pool.names.iter().map(row).collect::<Vec<_>>()
    };
    let mut rows: Vec<_> = modules.pools.iter().flat_map(rows).collect();
    rows.sort();
    let shared = match rows.is_empty() {
        true => "Neither this site nor a partner shares such a module.".into(),
        false => table(&["module", "site", "pool"], rows),
    };
    let withheld = modules.withheld.iter().map(|one| {
        format!(
            "\n{} is not shared, since a job would not see {}; add that to `folders` under [modules]",
            one.name, one.folder
        )
    });
    shared + &withheld.collect::<String>()
}

pub(super) fn run(part: Option<String>, client: &Client, screen: Screen) -> Result<()> {
    let (mut modules, part): (ModulesView, _) =
        (client.get(&["modules"], &[])?, part.unwrap_or_default().to_lowercase());
    let is_meant = |name: &str| name.to_lowercase().contains(&part);
    modules.pools.iter_mut().for_each(|pool| pool.names.retain(|name| is_meant(name)));
    modules.pools.retain(|pool| !pool.names.is_empty());
    modules.withheld.retain(|one| is_meant(&one.name));
    screen.show(&modules, listing)
}
