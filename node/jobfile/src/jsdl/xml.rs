//! A document as a tree, in which a sweep can replace values without copying it.

use std::collections::BTreeMap;

use intertie_slurm_syntax::text::quoted;
use quick_xml::events::Event;
use quick_xml::name::ResolveResult;
use quick_xml::{NsReader, XmlVersion};

use crate::{Fault, fault};

const DEEPEST: usize = 64;
const MOST_ELEMENTS: usize = 300_000;
const MOST_ATTRIBUTES: usize = 64;
const EXTENSION: &str = "urn:intertie:jsdl:1";

pub(super) struct Document(Vec<Element>);

#[derive(Default)]
struct Element {
    name: String,
    is_foreign: bool,
    line: usize,
    attributes: Vec<(String, String)>,
    text: String,
    children: Vec<usize>,
    /// One past its last descendant.
    end: usize,
}

/// An element's text, or one of its attributes.
pub(super) type Place = (usize, Option<String>);
pub(super) type Swept = BTreeMap<Place, String>;

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    document: &'a Document,
    swept: &'a Swept,
    index: usize,
}

impl Document {
    pub(super) fn parse(text: &str) -> Result<Self, Fault> {
        let mut reader = NsReader::from_str(text);
        reader.config_mut().expand_empty_elements = true;
        let (mut elements, mut open, mut line, mut counted) =
            (Vec::<Element>::new(), Vec::<usize>::new(), 1, 0);
        loop {
            let position = reader.buffer_position() as usize;
            line += text.as_bytes()[counted..position].iter().filter(|byte| **byte == b'\n').count();
            counted = position;
            let broken =
                |error: &dyn std::fmt::Display| Fault { line, cause: format!("the XML is broken: {error}") };
            let content = match reader.read_resolved_event().map_err(|error| broken(&error))? {
                (_, Event::Start(_)) if open.len() == DEEPEST => {
                    return fault(line, "elements are nested more than 64 deep");
                }
                (_, Event::Start(_)) if elements.len() == MOST_ELEMENTS => {
                    return fault(line, "there are more than 300000 elements");
                }
                (_, Event::Start(_)) if open.is_empty() && !elements.is_empty() => {
                    return Err(broken(&"a second element follows the outermost"));
                }
                (namespace, Event::Start(start)) => {
                    let is_foreign = match namespace {
                        ResolveResult::Bound(uri) => uri.0 != EXTENSION && !uri.0.contains("gf.org/jsdl/"),
                        ResolveResult::Unbound => false,
                        ResolveResult::Unknown(prefix) => {
                            return Err(broken(&format!("the prefix {} has no xmlns", quoted(&prefix))));
                        }
                    };
                    let mut attributes = Vec::new();
                    for attribute in start.attributes().take(MOST_ATTRIBUTES + 1) {
                        let attribute = attribute.map_err(|error| broken(&error))?;
                        let value = attribute
                            .normalized_value(XmlVersion::Implicit1_0)
                            .map_err(|error| broken(&error))?;
                        attributes.push((attribute.key.local_name().as_ref().into(), value.into_owned()));
                    }
                    if attributes.len() > MOST_ATTRIBUTES {
                        return fault(line, "an element has more than 64 attributes");
                    }
                    let index = elements.len();
                    open.last().into_iter().for_each(|parent| elements[*parent].children.push(index));
                    elements.push(Element {
                        name: start.local_name().as_ref().into(),
                        is_foreign,
                        line,
                        attributes,
                        ..Element::default()
                    });
                    open.push(index);
                    continue;
                }
                (_, Event::End(_)) => {
                    let end = elements.len();
                    open.pop().into_iter().for_each(|index| elements[index].end = end);
                    continue;
                }
                (_, Event::Text(text)) => text.xml10_content(),
                (_, Event::CData(text)) => text.xml10_content(),
                (_, Event::GeneralRef(name)) => quick_xml::escape::unescape(&format!("&{};", &*name))
                    .map_err(|error| broken(&error))?
                    .into_owned()
                    .into(),
                (_, Event::DocType(_)) => {
                    return fault(
                        line,
                        "a DOCTYPE could define entities without end, and JSDL needs none; remove it",
                    );
                }
                (_, Event::Eof) => match open.last().map(|index| &elements[*index]) {
                    Some(element) => {
                        return fault(
                            element.line,
                            format!("the XML is broken: <{}> is never closed", element.name),
                        );
                    }
                    None if elements.is_empty() => return Err(broken(&"it has no element")),
                    None => return Ok(Self(elements)),
                },
                _ => continue,
            };
            open.last().into_iter().for_each(|index| elements[*index].text += &content);
        }
    }

    pub(super) fn root<'a>(&'a self, swept: &'a Swept) -> Node<'a> {
        Node { document: self, swept, index: 0 }
    }
}

impl<'a> Node<'a> {
    fn element(self) -> &'a Element {
        &self.document.0[self.index]
    }

    pub(super) fn at(self, index: usize) -> Self {
        Self { index, ..self }
    }

    pub(super) fn index(self) -> usize {
        self.index
    }

    pub(super) fn name(self) -> &'a str {
        &self.element().name
    }

    pub(super) fn line(self) -> usize {
        self.element().line
    }

    /// Whether it is neither of JSDL and its standard extensions nor Intertie's.
    pub(super) fn is_foreign(self) -> bool {
        self.element().is_foreign
    }

    pub(super) fn text(self) -> &'a str {
        self.raw().trim()
    }

    /// Spaces are kept, unless they only lay the document out.
    pub(super) fn value(self) -> &'a str {
        if self.raw().contains('\n') { self.text() } else { self.raw() }
    }

    fn raw(self) -> &'a str {
        self.swept.get(&(self.index, None)).unwrap_or(&self.element().text)
    }

    pub(super) fn attribute(self, name: &str) -> Option<&'a str> {
        let (_, written) = self.element().attributes.iter().find(|(key, _)| key == name)?;
        Some(self.swept.get(&(self.index, Some(name.into()))).unwrap_or(written).trim())
    }

    pub(super) fn is_set(self, attribute: &str) -> bool {
        self.attribute(attribute).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        self.element().children.iter().map(move |index| self.at(*index))
    }

    /// With itself, in the document's order.
    pub(super) fn descendants(self) -> impl ExactSizeIterator<Item = Self> {
        (self.index..self.element().end).map(move |index| self.at(index))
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

    /// `text` is its own, or one of its attributes.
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
