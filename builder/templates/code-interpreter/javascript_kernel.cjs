// The process of a JavaScript context. piped_kernel.py describes the reports that it writes.
//
// Cells run in V8's REPL mode, which allows top-level await, and declaring a `let` or a `const` again.
// An interrupt ends the wait for a promise, but cannot cancel the timers or requests behind it.
'use strict'

const { writeFileSync } = require('node:fs')
const { Session } = require('node:inspector')
const { createRequire } = require('node:module')
const { join } = require('node:path')
const { inspect, types } = require('node:util')
const vm = require('node:vm')
const { Worker } = require('node:worker_threads')

const { IMPORT_FUNCTION, rewriteImports } = require('./javascript_imports.cjs')

/** @typedef {Record<string, string | null | undefined>} Variables */
/** @typedef {{ cell: number, code: string, changes: Variables, variables: Variables }} Command */
/** @typedef {{ name: string, value: string, traceback: string }} Failure */

const RECEIVER = '__thawboxReceive'
const INTERRUPTED = { name: 'Interrupted', value: 'the cell was interrupted', traceback: '' }

const [commands, reports] = process.argv.splice(2).map(Number)
const session = new Session()

// The number of the running cell, or 0. The worker reads it too.
const runningCell = new Int32Array(new SharedArrayBuffer(Int32Array.BYTES_PER_ELEMENT))

/** @type {Variables} */
let hiddenVariables = {}

/** @param {object} message */
function report(message) {
  writeFileSync(reports, `${JSON.stringify(message)}\n`)
}

/** @param {Variables} variables */
function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (typeof value === 'string') process.env[name] = value
    else delete process.env[name]
  }
}

/** Gives cells a `require` and an `import` that look for modules from the context's folder. */
function provideModules() {
  const filename = join(process.cwd(), 'cell.js')
  const requireFromCell = createRequire(filename)
  const importFromCell = vm.runInThisContext('(name, options) => import(name, options)', {
    filename,
    importModuleDynamically: vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER,
  })

  /** @type {(name: string, options?: object) => Promise<unknown>} */
  async function importModule(name, options) {
    try {
      return await importFromCell(name, options)
    } catch (error) {
      if (Object(error).code !== 'ERR_MODULE_NOT_FOUND') throw error
      // Only `require` searches the system's folders and NODE_PATH.
      const exported = requireFromCell(name)
      return { default: exported, ...exported }
    }
  }

  Object.assign(globalThis, { require: requireFromCell })
  Object.defineProperty(globalThis, IMPORT_FUNCTION, { value: importModule })
}

/**
 * Returns the value that one of the inspector's handles stands for.
 * @param {import('node:inspector').Runtime.RemoteObject} handle
 */
function dereference({ objectId, unserializableValue, value }) {
  if (!objectId) return unserializableValue ? vm.runInThisContext(unserializableValue) : value
  let received
  Object.defineProperty(globalThis, RECEIVER, {
    configurable: true,
    value: (/** @type {unknown} */ object) => void (received = object),
  })
  const functionDeclaration = `(object) => ${RECEIVER}(object)`
  session.post('Runtime.callFunctionOn', { objectId, functionDeclaration, arguments: [{ objectId }] })
  session.post('Runtime.releaseObject', { objectId })
  return received
}

/**
 * Resolves to the value of the last expression, which is awaited if it is a promise.
 * @param {Command} command
 * @returns {Promise<unknown>}
 */
async function evaluate({ cell, code }) {
  const expression = `${rewriteImports(code)}\n//# sourceURL=cell-${cell}`
  const request = { expression, replMode: true, awaitPromise: true }
  /** @type {import('node:inspector').Runtime.EvaluateReturnType} */
  const { result, exceptionDetails } = await new Promise((resolve, reject) => {
    session.post('Runtime.evaluate', request, (error, answer) =>
      error ? reject(error) : resolve(Object(answer)),
    )
  })
  if (exceptionDetails) throw dereference(exceptionDetails.exception ?? result)
  return dereference(result)
}

/** @param {unknown} value */
function describeResult(value) {
  const text = typeof value === 'string' ? value : inspect(value)
  try {
    const isData = Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)
    return isData ? { text, json: JSON.parse(JSON.stringify(value)) } : { text }
  } catch {
    return { text }
  }
}

/** @param {unknown} error */
function describeError(error) {
  if (!(error instanceof Error) && !types.isNativeError(error)) {
    return { name: 'Error', value: typeof error === 'string' ? error : inspect(error), traceback: '' }
  }
  const lines = String(error.stack ?? '').split('\n')
  const firstOwnFrame = lines.findIndex((line) => line.includes(__dirname) || line.includes('node:inspector'))
  const traceback = lines.slice(0, firstOwnFrame < 0 ? undefined : firstOwnFrame).join('\n')
  return { name: String(error.name), value: String(error.message), traceback }
}

/** @type {(cell: number, error?: Failure) => void} */
function finish(cell, error) {
  if (Atomics.compareExchange(runningCell, 0, cell, 0) !== cell) return
  setVariables(hiddenVariables)
  report({ cell, type: 'finished', error })
}

/** @param {Command} command */
async function run(command) {
  const { cell, changes, variables } = command
  setVariables(changes)
  hiddenVariables = Object.fromEntries(Object.keys(variables).map((name) => [name, process.env[name]]))
  setVariables(variables)
  Atomics.store(runningCell, 0, cell)
  report({ cell, type: 'started' })
  try {
    const value = await evaluate(command)
    if (value !== undefined && Atomics.load(runningCell, 0) === cell) {
      report({ cell, type: 'result', is_main_result: true, ...describeResult(value) })
    }
    finish(cell)
  } catch (error) {
    finish(cell, describeError(error))
  }
}

session.connect()
provideModules()
process.on('SIGINT', () => {})
process.on('uncaughtException', (error) => console.error('Uncaught', error))
process.on('unhandledRejection', (reason) => console.error('Unhandled rejection:', reason))

new Worker(join(__dirname, 'javascript_commands.cjs'), { workerData: { commands, runningCell } })
  .on('online', () => report({ cell: 0, type: 'finished' }))
  .on('exit', () => process.exit(1))
  .on('message', (command) => {
    if (command.interrupt) finish(command.cell, INTERRUPTED)
    // Terminating a cell must not unwind the handler of this port.
    else setImmediate(run, command)
  })
