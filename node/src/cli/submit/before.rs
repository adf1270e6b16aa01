//! Notes the state of each file that a job's results may replace: those that are sent, and those that are named.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use intertie_host::stamps::{Before, Stamp};
use intertie_runner::selection::{EVERYTHING, Selection, is_hidden, is_pattern};
use walkdir::WalkDir;

use super::{Jobs, Origin};
use crate::cli::inputs::{Inputs, place_of};

/// Of the entries that are looked at for one output. A result for any further one is set aside.
const MOST_SEARCHED: usize = 200_000;

/// `places` are the paths that a job file gives to its streams and outputs.
pub(super) fn take(
    jobs: &Jobs,
    inputs: Option<&Inputs>,
    outputs: BTreeSet<String>,
    places: BTreeSet<String>,
) -> Before {
    let mut stamps = BTreeMap::new();
    for (place, (_, about)) in
        inputs.iter().flat_map(|inputs| &inputs.files).filter(|(_, (_, about))| !about.is_dir())
    {
        stamps.insert(Before::key(place), Stamp::of(about));
    }
    let outputs: Vec<_> = outputs.into_iter().collect();
    let selection = Selection::new(&outputs);
    for name in selection.names() {
        let fixed: PathBuf = name.iter().take_while(|part| !is_pattern(&part.to_string_lossy())).collect();
        let is_wanted = |path: &Path| selection.covers(path) && selection.names_hidden_parts(path);
        stamp_beneath(&fixed, false, &is_wanted, &mut stamps);
    }
    for place in &places {
        stamp_beneath(Path::new(place), true, &|_| true, &mut stamps);
    }
    let named = jobs.asked.input.iter().flat_map(|path| place_of(path));
    let named = named.chain(inputs.iter().flat_map(|inputs| inputs.unhidden.clone()));
    Before {
        stamps,
        inputs: named.map(|path| Before::key(&path)).collect(),
        outputs: if outputs.is_empty() { vec![EVERYTHING.into()] } else { outputs },
        script: script_within(jobs).map(|path| Before::key(&path)),
    }
}

fn stamp_beneath(
    top: &Path,
    follows_link: bool,
    is_wanted: &dyn Fn(&Path) -> bool,
    stamps: &mut BTreeMap<String, Stamp>,
) {
    let walk = WalkDir::new(Path::new(".").join(top))
        .follow_root_links(follows_link)
        .same_file_system(true)
        .into_iter();
    let is_open = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_type().is_dir() || !is_hidden(entry.file_name())
    };
    for entry in walk.filter_entry(is_open).take(MOST_SEARCHED).flatten() {
        let key = Before::key(entry.path());
        let about = if follows_link && entry.depth() == 0 {
            entry.path().metadata().ok()
        } else {
            entry.metadata().ok()
        };
        if let Some(about) = about.filter(|about| !about.is_dir() && is_wanted(Path::new(&key))) {
            // What a followed link leads to is the file that would be replaced.
            if follows_link || !stamps.contains_key(&key) {
                stamps.insert(key, Stamp::of(&about));
            }
        }
    }
}

fn script_within(jobs: &Jobs) -> Option<PathBuf> {
    let Origin::File(path) = &jobs.origin else { return None };
    let folder = Path::new(".").join(path).parent()?.canonicalize().ok()?;
    Some(folder.strip_prefix(std::env::current_dir().ok()?).ok()?.join(path.file_name()?))
}
