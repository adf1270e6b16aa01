//! A JSDL document's elements, in which a sweep can replace values without copying the tree.

use std::collections::BTreeMap;

use intertie_slurm_syntax::text::quoted;
use roxmltree::{Document as Tree, NodeId};

use super::limits;
use crate::{Fault, fault};

const EXTENSION: &str = "urn:intertie:jsdl:1";

self_cell::self_cell!(
    struct Parsed {
        owner: String,
        #[covariant]
        dependent: Tree,
    }
);

pub(super) struct Document {
    parsed: Parsed,
    /// The number of the line on which the tree's text begins, and where each of its lines ends.
    first_line: usize,
    line_ends: Vec<usize>,
    /// The text of each element in which comments or other elements break it into pieces.
    joined: BTreeMap<usize, String>,
}

/// An element's text, or one of its attributes.
pub(super) type Place = (usize, Option<String>);
pub(super) type Swept = BTreeMap<Place, String>;

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    document: &'a Document,
    swept: &'a Swept,
    element: roxmltree::Node<'a, 'a>,
}

impl Document {
    pub(super) fn parse(whole: &str) -> Result<Self, Fault> {
        limits::check(whole)?;
        // XML allows nothing before its declaration, but a document that is pasted into a script often has a blank line.
        let text = whole.trim_start();
        let first_line = 1 + whole[..whole.len() - text.len()].matches('\n').count();
        let parsed = Parsed::try_new(text.to_owned(), |text| Tree::parse(text)).map_err(|error| {
            let (line, place) = (first_line + error.pos().row as usize - 1, format!(" at {}", error.pos()));
            match error {
                roxmltree::Error::UnknownNamespace(prefix, _) => {
                    limits::broken(line, format!("the prefix {} has no xmlns", quoted(&prefix)))
                }
                error => limits::broken(line, error.to_string().replace(&place, "")),
            }
        })?;
        let in_pieces =
            parsed.borrow_dependent().descendants().filter(|node| node.first_child() != node.last_child());
        let join = |node: roxmltree::Node| {
            let pieces = node.children().filter(|child| child.is_text()).filter_map(|child| child.text());
            (node.id().get_usize(), pieces.collect())
        };
        let (joined, line_ends) =
            (in_pieces.map(join).collect(), text.match_indices('\n').map(|(at, _)| at).collect());
        Ok(Self { parsed, first_line, line_ends, joined })
    }

    pub(super) fn root<'a>(&'a self, swept: &'a Swept) -> Node<'a> {
        Node { document: self, swept, element: self.parsed.borrow_dependent().root_element() }
    }
}

impl<'a> Node<'a> {
    /// Returns the element that has this [`Self::index`].
    pub(super) fn at(self, index: usize) -> Self {
        let element = self.element.document().get_node(NodeId::from(index));
        Self { element: element.expect("the index is from this document"), ..self }
    }

    /// Returns the element's index. Indices rise in the document's order.
    pub(super) fn index(self) -> usize {
        self.element.id().get_usize()
    }

    pub(super) fn name(self) -> &'a str {
        self.element.tag_name().name()
    }

    pub(super) fn line(self) -> usize {
        let Document { first_line, line_ends, .. } = self.document;
        first_line + line_ends.partition_point(|end| *end < self.element.range().start)
    }

    /// Says whether the element belongs neither to JSDL and its standard extensions nor to Intertie's extension.
    pub(super) fn is_foreign(self) -> bool {
        let namespace = self.element.tag_name().namespace();
        namespace.is_some_and(|uri| !uri.is_empty() && uri != EXTENSION && !uri.contains("gf.org/jsdl/"))
    }

    pub(super) fn text(self) -> &'a str {
        self.raw().trim()
    }

    /// Returns the text with its spaces, unless they only lay the document out.
    pub(super) fn value(self) -> &'a str {
        if self.raw().contains('\n') { self.text() } else { self.raw() }
    }

    fn raw(self) -> &'a str {
        let own = self.swept.get(&(self.index(), None)).or_else(|| self.document.joined.get(&self.index()));
        own.map(String::as_str).or_else(|| self.element.text()).unwrap_or_default()
    }

    /// Finds an attribute by its local name, in any namespace.
    pub(super) fn attribute(self, name: &str) -> Option<&'a str> {
        let written = self.element.attributes().find(|attribute| attribute.name() == name)?.value();
        Some(self.swept.get(&(self.index(), Some(name.into()))).map_or(written, String::as_str).trim())
    }

    pub(super) fn is_set(self, attribute: &str) -> bool {
        self.attribute(attribute).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        self.element.children().filter(|node| node.is_element()).map(move |element| Self { element, ..self })
    }

    /// Returns this element and all elements within it, in the document's order.
    pub(super) fn descendants(self) -> impl Iterator<Item = Self> {
        self.element
            .descendants()
            .filter(|node| node.is_element())
            .map(move |element| Self { element, ..self })
    }

    pub(super) fn all(self, name: &'a str) -> impl Iterator<Item = Self> {
        self.children()
            .filter(move |child| child.name() == name && !child.is_foreign() && !child.is_set("nil"))
    }

    pub(super) fn only(self, name: &'a str) -> Result<Option<Self>, Fault> {
        let mut all = self.all(name);
        match (all.next(), all.next()) {
            (_, Some(second)) => {
                fault(second.line(), format!("<{}> has a second <{name}>; keep one", self.name()))
            }
            (first, None) => Ok(first),
        }
    }

    /// Reads a number from `text`, which is the element's own text or the value of one of its attributes.
    pub(super) fn number(self, text: &str) -> Result<f64, Fault> {
        let number = text.parse::<f64>().ok().filter(|number| !number.is_nan());
        number.map_or_else(
            || {
                fault(
                    self.line(),
                    format!(
                        "{} in <{}> is no number: write it like 4, 4.0 or 1e9, with no unit",
                        quoted(text),
                        self.name()
                    ),
                )
            },
            Ok,
        )
    }

    pub(super) fn whole(self) -> Result<u64, Fault> {
        match self.number(self.text())? {
            number if number >= 0.0 && number.fract() == 0.0 => Ok(number as u64),
            _ => fault(self.line(), format!("<{}> needs a whole number that is not negative", self.name())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_joined_and_lines_count_from_the_start_of_the_file() {
        let text = "\n<?xml version='1.0'?>\n<a xmlns:v='urn:v'>x<!-- y -->&lt;<![CDATA[&]]>\n<v:b v:n=' 1 '/><c xmlns=''>z</c></a>";
        let (document, swept) = (Document::parse(text).unwrap(), Swept::new());
        let read =
            |node: Node| format!("{} {} {} {:?}", node.line(), node.name(), node.is_foreign(), node.text());
        let all: Vec<_> = document.root(&swept).descendants().map(read).collect();
        assert_eq!(all, ["3 a false \"x<&\"", "4 b true \"\"", "4 c false \"z\""]);
        assert_eq!(document.root(&swept).children().next().unwrap().attribute("n"), Some("1"));
    }

    #[test]
    fn a_document_that_is_broken_or_beyond_a_limit_is_refused_with_its_line() {
        let attributes = |count| (0..count).map(|number| format!(" a{number}=''")).collect::<String>();
        let nested = |depth| "<b>".repeat(depth) + &"</b>".repeat(depth);
        let within = |text: &str| Document::parse(&format!("\n<a>\n{text}\n</a>"));
        for text in [nested(63), "<b/>".repeat(299_999), format!("<b{}/>", attributes(64))] {
            assert!(within(&text).is_ok());
        }
        for (text, cause) in [
            (nested(64), "nested more than 64 deep"),
            ("<b/>".repeat(300_000), "more than 300000 elements"),
            (format!("<b{}/>", attributes(65)), "more than 64 attributes"),
            ("<!DOCTYPE a>".into(), "a DOCTYPE"),
            ("<p:b/>".into(), "the prefix \"p\" has no xmlns"),
            ("&lol;".into(), "the XML is broken: unknown entity reference 'lol'"),
            ("<b></c>".into(), "the XML is broken"),
            ("</a><a>".into(), "a second element follows the outermost"),
        ] {
            let fault = within(&text).err().unwrap();
            assert!(fault.line == 3 && fault.cause.contains(cause), "{fault:?}");
        }
        let fault = Document::parse("<a>\n<b>\n").err().unwrap();
        assert_eq!((fault.line, fault.cause.as_str()), (2, "the XML is broken: <b> is never closed"));
    }
}
