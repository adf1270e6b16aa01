//! The part of XPath with which a sweep names what it changes.

use std::ops::Range;

use intertie_slurm_syntax::text::quoted;

use super::xml::{Node, Place};

const MOST_STEPS: usize = 32;

/// A value, or some of its characters.
pub(super) struct Target {
    pub(super) place: Place,
    pub(super) original: String,
    pub(super) bytes: Range<usize>,
}

/// Finds what an expression names. Prefixes are not heeded, since real documents bind them wrongly and no two of
/// JSDL's siblings share a name.
pub(super) fn select(root: Node, expression: &str) -> Result<Target, String> {
    let unreadable = || {
        format!(
            "{} is not understood: write a path such as //posix:Argument[2] or //posix:Environment[@name='N'], or substring(PATH, 4, 1)",
            quoted(expression)
        )
    };
    let call = expression
        .trim_start_matches("fn:")
        .strip_prefix("substring")
        .and_then(|call| call.trim().strip_prefix('(')?.strip_suffix(')'));
    let arguments = call.map_or(vec![expression], |call| outside_brackets(call, ','));
    let numbers = arguments[1..]
        .iter()
        .map(|number| number.trim().parse::<usize>().ok())
        .collect::<Option<Vec<_>>>()
        .ok_or_else(unreadable)?;
    let mut steps = outside_brackets(arguments[0].trim(), '/');
    steps.pop_if(|last| last.trim() == "text()");
    let attribute = steps.pop_if(|last| last.starts_with('@')).map(|name| local(&name[1..]).to_owned());
    let (mut found, mut any_depth) = (None::<Vec<Node>>, false);
    for step in steps
        .get(1..)
        .filter(|rest| steps[0].is_empty() && rest.len() <= MOST_STEPS)
        .ok_or_else(unreadable)?
    {
        if step.is_empty() {
            any_depth = true;
            continue;
        }
        let is_deep = std::mem::take(&mut any_depth);
        let mut parents = found.clone().unwrap_or_default();
        if is_deep {
            parents =
                found.as_deref().unwrap_or(&[root]).iter().flat_map(|node| node.descendants()).collect();
            parents.sort_by_key(|node| node.index());
            parents.dedup_by_key(|node| node.index());
        }
        let families = parents
            .into_iter()
            .map(|parent| parent.children().collect())
            .chain(found.is_none().then(|| vec![root]));
        found = Some(
            families
                .map(|family| pick(family, step))
                .collect::<Option<Vec<_>>>()
                .ok_or_else(unreadable)?
                .concat(),
        );
    }
    let found = found.unwrap_or_default();
    let [node] = found[..] else {
        return Err(format!("{} matches {} elements, and must match one", quoted(expression), found.len()));
    };
    if let Some(child) = node.children().next().filter(|_| attribute.is_none()) {
        return Err(format!(
            "<{}> holds elements, and only text is swept; add /{} to the path",
            node.name(),
            child.name()
        ));
    }
    let original = attribute.as_deref().map_or(Some(node.value()), |name| node.attribute(name));
    let original = original.ok_or_else(|| format!("<{}> has no such attribute", node.name()))?;
    let offset =
        |characters: usize| original.char_indices().nth(characters).map_or(original.len(), |(at, _)| at);
    let bytes = match numbers[..] {
        [] => 0..original.len(),
        [first @ (1..)] => offset(first - 1)..original.len(),
        [first @ (1..), length] => offset(first - 1)..offset((first - 1).saturating_add(length)),
        _ => return Err("substring takes a first character, which counts from 1, and a length".into()),
    };
    Ok(Target { place: (node.index(), attribute), original: original.into(), bytes })
}

fn local(name: &str) -> &str {
    name.rsplit(':').next().unwrap_or(name).trim()
}

fn outside_brackets(text: &str, separator: char) -> Vec<&str> {
    let mut depth = 0;
    let separates = |c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && c == separator
    };
    text.split(separates).collect()
}

/// Returns the elements of `family`, the children of one parent, that the step names.
fn pick<'a>(mut family: Vec<Node<'a>>, step: &str) -> Option<Vec<Node<'a>>> {
    let mut pieces = step.split('[');
    let name = local(pieces.next()?);
    family.retain(|node| name == "*" || node.name() == name);
    for predicate in pieces {
        let predicate = predicate.trim().strip_suffix(']')?.trim();
        family = match predicate
            .split_once('=')
            .map(|(what, value)| (what.trim(), value.trim().trim_matches(['\'', '"'])))
        {
            None if predicate == "last()" => Vec::from_iter(family.pop()),
            None => Vec::from_iter(family.get(predicate.parse::<usize>().ok()?.checked_sub(1)?).copied()),
            Some(("." | "text()", value)) => family.into_iter().filter(|node| node.text() == value).collect(),
            Some((what, value)) => {
                let has = |node: &Node| match what.strip_prefix('@') {
                    Some(attribute) => node.attribute(local(attribute)) == Some(value),
                    None => node.children().any(|child| child.name() == local(what) && child.text() == value),
                };
                family.into_iter().filter(has).collect()
            }
        };
    }
    Some(family)
}
