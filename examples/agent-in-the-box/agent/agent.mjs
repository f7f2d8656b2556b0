// An agent that lives in a sandbox. It does the task in its arguments, and prints its progress as JSON lines.

import { spawnSync } from 'node:child_process'

const API = process.env.ANTHROPIC_BASE_URL ?? 'https://api.anthropic.com'
const MODEL = process.env.ANTHROPIC_MODEL ?? 'claude-sonnet-5-6'
// A placeholder. The host puts the real key in its place, on the way to the API.
const KEY = process.env.ANTHROPIC_API_KEY ?? ''
const MAX_TURNS = 30
const MAX_OUTPUT_CHARACTERS = 20_000
const TIMEOUT_SECONDS = 240

const BASH = {
  name: 'bash',
  description: 'Runs a command on this Linux computer, which has no network.',
  input_schema: { type: 'object', properties: { command: { type: 'string' } }, required: ['command'] },
}

/**
 * @typedef {{ type: 'text', text: string }} Words
 * @typedef {{ type: 'tool_use', id: string, input: { command: string } }} Call
 * @typedef {{ type: 'tool_result', tool_use_id: string, content: string }} Result
 * @typedef {{ role: 'user' | 'assistant', content: string | (Words | Call | Result)[] }} Message
 */

/**
 * @param {string} event
 * @param {object} details
 */
function report(event, details) {
  console.log(JSON.stringify({ event, ...details }))
}

/** @param {Message[]} messages */
async function ask(messages) {
  const response = await fetch(`${API}/v1/messages`, {
    method: 'POST',
    headers: { 'x-api-key': KEY, 'anthropic-version': '2023-06-01', 'content-type': 'application/json' },
    body: JSON.stringify({ model: MODEL, max_tokens: 4096, tools: [BASH], messages }),
  })
  if (!response.ok) throw new Error(`the model's API answered ${response.status}: ${await response.text()}`)
  return /** @type {{ content: (Words | Call)[] }} */ (await response.json()).content
}

/**
 * @param {Call} call
 * @returns {Result}
 */
function run({ id, input: { command } }) {
  report('running', { command })
  const options = /** @type {const} */ ({ encoding: 'utf8', timeout: 1000 * TIMEOUT_SECONDS })
  const { stdout, stderr, status, signal } = spawnSync('bash', ['-c', command], options)
  report('ran', { status: status ?? signal })
  const output = `${stdout}${stderr}`.slice(-MAX_OUTPUT_CHARACTERS)
  return { type: 'tool_result', tool_use_id: id, content: `${output}exit status ${status ?? signal}` }
}

/** @param {string} task */
async function work(task) {
  /** @type {Message[]} */
  const messages = [{ role: 'user', content: task }]
  for (let turn = 1; turn <= MAX_TURNS; turn++) {
    report('thinking', { turn })
    const content = await ask(messages)
    const calls = content.filter((block) => block.type === 'tool_use')
    if (calls.length === 0) return content.map((block) => (block.type === 'text' ? block.text : '')).join('')
    messages.push({ role: 'assistant', content }, { role: 'user', content: calls.map(run) })
  }
  throw new Error(`the model has not finished in ${MAX_TURNS} turns`)
}

report('done', { answer: await work(process.argv.slice(2).join(' ')) })
