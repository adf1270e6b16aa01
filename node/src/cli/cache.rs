//! `intertie cache`.

use anyhow::Result;
use intertie_api_types::cache::{CacheView, TreeView, Trimming};
use intertie_protocol::Size;

use super::client::Client;
use crate::screen::{Screen, clipped, short, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Remove the folders that no job needs, the least recently used first
    Trim {
        /// Stop once the rest takes no more than this, such as 10G [default: remove all]
        #[arg(long, value_name = "SIZE")]
        to: Option<Size>,
    },
}

fn listing(cache: &CacheView) -> String {
    let row = |tree: &TreeView| {
        let state = match (tree.whole, tree.in_use) {
            (false, _) => "partial",
            (true, true) => "in use",
            (true, false) => "kept",
        };
        let size = Size::roughly(tree.bytes).to_string();
        vec![short(&tree.id), clipped(&tree.user), tree.site.clone(), size, when(&tree.used), state.into()]
    };
    let [bytes, limit] =
        [cache.trees.iter().map(|tree| tree.bytes).sum(), cache.limit_bytes].map(Size::roughly);
    match cache.trees.is_empty() {
        true => format!("No folder is cached. The cache may take {limit}."),
        false => format!(
            "{}\nThese take at most {bytes}, and the cache may take {limit}.",
            table(&["tree", "user", "site", "size", "last used", "state"], cache.trees.iter().map(row))
        ),
    }
}

pub(super) fn run(command: Option<Command>, client: &Client, screen: Screen) -> Result<()> {
    let cache = match command {
        None => client.get(&["cache"], &[])?,
        Some(Command::Trim { to }) => {
            client.post(&["cache", "trim"], &Trimming { to_bytes: to.map_or(0, |size| size.0) })?
        }
    };
    screen.show(&cache, listing)
}
