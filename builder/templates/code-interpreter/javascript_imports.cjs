// Cells are scripts, which cannot have import statements. This turns those into calls of a function.
'use strict'

const { Script } = require('node:vm')

const IMPORT_FUNCTION = '__thawboxImport'

const STATEMENT = new RegExp(
  String.raw`(?<![\w$.])import\b\s*(?:(?<clause>[\w$\s,*]*(?:\{[^{}]*\}\s*)?)\bfrom\s*)?` +
    String.raw`(?<source>'[^'\n]*'|"[^"\n]*")(?:\s*with\s*(?<attributes>\{[^{}]*\}))?`,
)
const CALL = /(?<![\w$.])import(?=\s*\()/
const STATEMENT_OR_CALL = new RegExp(`${STATEMENT.source}|${CALL.source}`, 'g')

/** @param {string} code */
function compiles(code) {
  try {
    new Script(`async () => {${code}\n}`)
    return true
  } catch {
    return false
  }
}

/** @param {RegExpMatchArray} match */
function translate(match) {
  const { clause = '', source, attributes } = match.groups ?? {}
  if (!source) return IMPORT_FUNCTION
  const module = `await ${IMPORT_FUNCTION}(${source}${attributes ? `, { with: ${attributes} }` : ''})`
  const patterns = []
  const defaultName = /^\s*([\w$]+)/.exec(clause)
  if (defaultName) patterns.push(`{ default: ${defaultName[1]} }`)
  const namespace = /\*\s*as\s+([\w$]+)/.exec(clause)
  if (namespace) patterns.push(namespace[1])
  const names = /\{[^]*\}/.exec(clause)
  if (names) patterns.push(names[0].replace(/\s+as\s/g, ': '))
  if (patterns.length === 0) return `void (${module});`
  return `const ${patterns.map((pattern) => `${pattern} = ${module}`).join(', ')};`
}

/** @param {string} code */
function rewriteImports(code) {
  const matches = [...code.matchAll(STATEMENT_OR_CALL)]

  /** @param {(match: RegExpMatchArray) => string} replacement */
  function replace(replacement) {
    let index = 0
    return code.replace(STATEMENT_OR_CALL, () => replacement(matches[index++]))
  }

  // V8 tells code from strings and comments: only in those can `@` stand without a syntax error.
  /** @param {RegExpMatchArray} match */
  function isCode(match) {
    return !compiles(replace((other) => (other === match ? '@' : other.groups?.source ? ';' : other[0])))
  }

  return replace((match) => (isCode(match) ? translate(match) : match[0]))
}

module.exports = { IMPORT_FUNCTION, rewriteImports }
