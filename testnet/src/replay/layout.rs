//! A scenario's sites and agreements, for real daemons.

use std::path::Path;

use anyhow::Result;
use intertie_api_types::agreements::Lent;
use intertie_protocol::{Credits, Rates};

use super::scenario::Draft;
use super::setting::{self, Setting};
use crate::federation::Layout;

pub(crate) fn layout_of(path: &Path) -> Result<Layout> {
    let setting = Setting::new(&Draft::new(Some(path), &[])?.scenario()?, None, 0, &mut Default::default())?;
    let terms = |setting::Link { give, take, prices: (least, top), .. }: &setting::Link| {
        let rates = |rates: &Rates| {
            format!("cpu-hour={},gpu-hour={}", Credits(rates.cpu_hour.into()), Credits(rates.gpu_hour.into()))
        };
        let price = format!("{}..{}", rates(least), rates(top));
        vec![
            format!("--give={}", Lent(*give)),
            format!("--take={}", Lent(*take)),
            format!("--price={price}"),
            format!("--transit={}", setting.transit),
        ]
    };
    let sites = setting.sites.iter().map(|site| (site.name.to_string(), site.cpus())).collect();
    Ok((sites, setting.links.iter().map(|(pair, link)| (*pair, terms(link))).collect()))
}
