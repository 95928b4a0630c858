//! Extracts ctypes calls and the `DLArray` definition from Python source text.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hetu_core::Result;

use super::signatures::ValueKind;
use super::tokenizer::{Token, TokenKind, tokenize};
use super::walk::find_python_files;
use crate::paths::add_path_context;

pub struct Module {
    /// The path relative to the package directory.
    pub name: String,
    tokens: Vec<Token>,
    cpu_links: OnceCell<HashSet<String>>,
}

/// A use of `handle.function`.
pub struct ForeignCall<'a> {
    pub module: &'a Module,
    pub line_number: usize,
    pub function: &'a str,
    /// The name in the last `def` before it.
    pub caller: Option<&'a str>,
    /// The kind of each argument, if its expression shows it. `None` if the function is not called
    /// here, or if an argument is unpacked.
    pub arguments: Option<Vec<Option<ValueKind>>>,
}

pub fn read_modules(package: &Path) -> Result<Vec<Module>> {
    let read_module = |path: PathBuf| {
        let bytes = std::fs::read(&path).map_err(add_path_context("reading", &path))?;
        let name = path.strip_prefix(package).unwrap_or(&path).display().to_string();
        Ok(Module::new(name, &String::from_utf8_lossy(&bytes)))
    };
    find_python_files(package)?.into_iter().map(read_module).collect()
}

impl Module {
    fn new(name: String, source: &str) -> Self {
        Self { name, tokens: tokenize(source), cpu_links: OnceCell::new() }
    }

    /// Returns the field names in `DLArray._fields_`, if this module defines it.
    pub fn parse_dlarray_fields(&self) -> Option<Vec<&str>> {
        let class_body = find_after(&self.tokens, &["class", "DLArray", "("]).next()?;
        let fields = get_enclosed(find_after(class_body, &["_fields_", "="]).next()?)?;
        let names = fields.iter().filter(|token| token.kind == TokenKind::String);
        Some(names.map(|token| &*token.text).collect())
    }

    pub fn has_number(&self, digits: &str) -> bool {
        let mut words = self.tokens.iter().filter(|token| token.kind == TokenKind::Word);
        words.any(|word| word.text.replace('_', "") == digits)
    }

    /// Whether it tests for the presence of `function`, in `DNNL_LIB` or with `hasattr`.
    pub fn is_probing(&self, function: &str) -> bool {
        let tests = find_after(&self.tokens, &["DNNL_LIB", "["])
            .chain(find_after(&self.tokens, &["DNNL_LIB", ".", "get", "("]))
            .chain(find_after(&self.tokens, &["hasattr", "(", "_LIB", ","]));
        let mut names = tests.filter_map(<[Token]>::first);
        names.any(|name| name.kind == TokenKind::String && name.text == function)
    }

    /// Whether it imports `function` from `cpu_links`, or accesses it as an attribute.
    pub fn uses_cpu_link(&self, function: &str) -> bool {
        let names = self.cpu_links.get_or_init(|| self.list_cpu_links());
        names.contains(function) || names.contains("*")
    }

    fn list_cpu_links(&self) -> HashSet<String> {
        let mut names = Vec::new();
        for rest in find_after(&self.tokens, &["cpu_links"]) {
            match rest {
                [keyword, alias, ..] if keyword.is("as") => {
                    names
                        .extend(find_after(rest, &[&alias.text, "."]).filter_map(<[Token]>::first));
                }
                _ => names.extend(rest.iter().take_while(|token| !token.is("\n"))),
            }
        }
        names.into_iter().map(|token| token.text.clone()).collect()
    }

    pub fn find_calls(&self, handle: &str) -> Vec<ForeignCall<'_>> {
        let pattern = [handle, "."];
        let calls = find_after(&self.tokens, &pattern).filter_map(|tokens| {
            // The attributes of `ctypes.CDLL` itself start with an underscore.
            let (name, rest) =
                tokens.split_first().filter(|(name, _)| !name.text.starts_with('_'))?;
            let list = get_enclosed(rest).filter(|_| rest[0].is("("));
            let arguments = list.and_then(classify_arguments);
            let preceding = &self.tokens[..self.tokens.len() - tokens.len()];
            let definition = preceding.windows(2).rfind(|pair| pair[0].is("def"));
            Some(ForeignCall {
                caller: definition.map(|pair| &*pair[1].text),
                module: self,
                line_number: name.line_number,
                function: &name.text,
                arguments,
            })
        });
        calls.collect()
    }
}

/// Yields the tokens after each occurrence of `pattern`.
fn find_after<'a>(tokens: &'a [Token], pattern: &[&str]) -> impl Iterator<Item = &'a [Token]> {
    tokens.windows(pattern.len()).enumerate().filter_map(move |(index, window)| {
        let is_match = window.iter().zip(pattern).all(|(token, text)| token.is(text));
        is_match.then(|| &tokens[index + pattern.len()..])
    })
}

/// Returns the tokens within the brackets that `tokens` starts with.
fn get_enclosed(tokens: &[Token]) -> Option<&[Token]> {
    let (open, rest) = tokens.split_first().filter(|(open, _)| open.is("(") || open.is("["))?;
    Some(&rest[..rest.iter().position(|token| token.depth <= open.depth)?])
}

/// Splits at each `separator` that is outside the brackets of `tokens`.
fn split_outside_brackets<'a>(tokens: &'a [Token], separator: &str) -> Vec<&'a [Token]> {
    tokens.split(|token| token.depth == tokens[0].depth && token.is(separator)).collect()
}

fn classify_arguments(list: &[Token]) -> Option<Vec<Option<ValueKind>>> {
    let arguments =
        split_outside_brackets(list, ",").into_iter().filter(|tokens| !tokens.is_empty());
    arguments.map(|tokens| (!tokens[0].is("*")).then(|| classify_expression(tokens))).collect()
}

fn classify_expression(tokens: &[Token]) -> Option<ValueKind> {
    if let [if_true, condition, ..] = split_outside_brackets(tokens, "if")[..] {
        let if_false = split_outside_brackets(condition, "else").pop();
        return classify_expression(if_true).or_else(|| classify_expression(if_false?));
    }
    let get_whole_list =
        |tokens| get_enclosed(tokens).filter(|list| list.len() + 2 == tokens.len());
    match tokens {
        [open, ..] if open.is("(") => classify_expression(get_whole_list(tokens)?),
        [word] if word.is("None") => Some(ValueKind::Pointer),
        [word] if word.is("True") || word.is("False") => Some(ValueKind::Int),
        [word] if word.kind == TokenKind::Word && word.text.parse::<u64>().is_ok() => {
            Some(ValueKind::Int)
        }
        [.., dot, attribute] if dot.is(".") && attribute.is("handle") => Some(ValueKind::Pointer),
        [module, dot, rest @ ..] if module.is("ctypes") && dot.is(".") => classify_expression(rest),
        [function, rest @ ..] => {
            get_whole_list(rest).and(ValueKind::from_ctypes_name(&function.text))
        }
        [] => None,
    }
}

#[test]
fn arguments_are_counted_and_classified() {
    use ValueKind::*;

    let parse_calls = |source| -> Vec<_> {
        let module = Module::new(String::new(), source);
        module.find_calls("_LIB").into_iter().map(|call| call.arguments).collect()
    };
    let source = "check(_LIB .Fill(\n a.handle, # (\n ctypes.c_float(f(a, b)), (s if s else None),
        c_int(1).value, x[0, 1], 3, c_size_t(n),\n))";
    let expected = [Some(Pointer), Some(Float), Some(Pointer), None, None, Some(Int), Some(Long)];
    assert_eq!(parse_calls(source), [Some(expected.to_vec())]);
    assert_eq!(
        parse_calls("_LIB.A(); _LIB.B(*a); f = _LIB.C\n(a)"),
        [Some(Vec::new()), None, None]
    );
    assert!(parse_calls("DNNL_LIB.get(a); '_LIB.A()'; _LIB._name # _LIB.B()").is_empty());
}
