//! The `#SBATCH` lines of a script, found and read as `sbatch` does.

use intertie_protocol::Task;
use intertie_slurm_syntax::options::{Kind, SBATCH, is_option};
use intertie_slurm_syntax::text::quoted;

use super::component::ComponentOptions;
use super::notes::{EVERY_WAY, Mistake, Notes, Place, WITHOUT_SLURM, mistake};
use super::variables;
use crate::text::Comment;
use crate::{Circumstances, Way, text};

/// The words of all the directives of one part. A value may be on the line after its option.
#[derive(Default)]
struct Words {
    words: Vec<String>,
    lines: Vec<usize>,
}

/// Gives at least one part. The variables and the command line apply to every part, as they do in sbatch.
pub(super) fn read(
    text: &str,
    given: &Circumstances,
    notes: &mut Notes,
) -> Result<Vec<ComponentOptions>, Mistake> {
    let (comments, mut parts) = (text::comments(text), vec![Words::default()]);
    for comment in &comments {
        let place = Place::Line(comment.number);
        // Slurm still reads the mark that its first versions used.
        let directive = ["#SBATCH", "#SLURM"].into_iter().find_map(|mark| comment.text.strip_prefix(mark));
        let Some(directive) = directive.filter(|_| comment.is_in_header) else {
            note_misplaced(comment, notes);
            continue;
        };
        let mut words = text::split(directive).or_else(|cause| mistake(place, cause))?;
        if words
            .first()
            .is_some_and(|word| ["hetjob", "packjob"].contains(&word.to_ascii_lowercase().as_str()))
        {
            if parts.len() == Task::MOST_PARTS {
                return mistake(place, "a job has at most 128 parts");
            }
            words.remove(0);
            parts.push(Words::default());
        }
        let last = parts.len() - 1;
        parts[last].lines.extend(words.iter().map(|_| comment.number));
        parts[last].words.extend(words);
    }
    let mut components = parts.iter().map(options).collect::<Result<Vec<_>, _>>()?;
    for component in &mut components {
        variables::apply(&given.variables, component);
        for option in &given.options {
            component.set(&option.name, &option.value, Place::CommandLine);
        }
    }
    for comment in &comments {
        note_foreign(comment, components[0].has("ignore-pbs"), notes);
    }
    Ok(components)
}

fn options(part: &Words) -> Result<ComponentOptions, Mistake> {
    let (mut component, mut rest, mut may_be_value) = (ComponentOptions::default(), &part.words[..], false);
    let flags: Vec<_> =
        SBATCH.entries().filter(|entry| entry.kind == Kind::Flag).map(|entry| entry.name).collect();
    while let Some(word) = rest.split_off_first() {
        let place = Place::Line(part.lines[part.words.len() - rest.len() - 1]);
        if !is_option(word) || word == "--" {
            // Nothing says whether an unknown option takes a value.
            if std::mem::take(&mut may_be_value) || (word == "--" && rest.is_empty()) {
                continue;
            }
            let advice = "quote a value with spaces, and begin a comment with #";
            return mistake(place, format!("{} is no option; {advice}", quoted(word)));
        }
        for option in SBATCH.read_word(word, &mut rest).or_else(|cause| mistake(place, cause))? {
            if word.starts_with("--") && word.contains('=') && flags.contains(&option.name.as_str()) {
                return mistake(place, format!("--{} takes no value", option.name));
            }
            may_be_value = option.name.starts_with('-') && !word.contains('=');
            component.set(&option.name, &option.value, place);
        }
    }
    Ok(component)
}

/// sbatch passes over these lines in silence, so the job is the same, but its author may expect otherwise.
fn note_misplaced(comment: &Comment, notes: &mut Notes) {
    if comment.resembling("#SBATCH").is_some() {
        let why = match comment.is_in_header {
            true => "write #SBATCH in capitals at the start of the line",
            false => "it comes after the first command",
        };
        let text = format!("this directive is ignored, as by sbatch: {why}");
        notes.warn(Some(Place::Line(comment.number)), EVERY_WAY, &text);
    }
}

/// Slurm also acts on the directives of PBS and LSF, and on those for burst buffers.
fn note_foreign(comment: &Comment, ignores_pbs: bool, notes: &mut Notes) {
    let (place, mark) = (Some(Place::Line(comment.number)), comment.text.split_whitespace().next());
    match mark.filter(|_| comment.is_in_header && comment.text.starts_with('#')) {
        Some(mark @ ("#PBS" | "#BSUB")) if !ignores_pbs => {
            let text = format!(
                "only Slurm reads {mark} lines; write this one as #SBATCH, or add --ignore-pbs to skip them"
            );
            notes.refuse(place, WITHOUT_SLURM, &text);
            let text =
                format!("Slurm reads this {mark} line, but Intertie's listings and quotas do not count it");
            notes.warn(place, &[Way::HomeSlurm], &text);
        }
        Some("#BB" | "#DW" | "#BB_LUA") => {
            super::treatment::refuse(place, "this directive", "a burst buffer belongs to one cluster", notes);
        }
        _ => {}
    }
}
