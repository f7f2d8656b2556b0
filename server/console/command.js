// Runs one command at a time, and shows its output.

import { call, run } from './api.js'
import { h, messageOf, toast } from './dom.js'
import { visible } from './format.js'

/** Characters. Older output is dropped. */
const MAX_OUTPUT = 200_000
// eslint-disable-next-line no-control-regex
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g

/** @type {import('./sandbox.js').Tab} */
export function commandTab(sandbox, signal) {
  const input = h('input', { class: 'id', 'aria-label': 'Command', placeholder: 'uname -a', spellcheck: 'false', autocapitalize: 'off' })
  const button = h('button', { class: 'primary' }, 'Run')
  const output = h('pre', { class: 'terminal', role: 'log', tabindex: 0, 'aria-label': 'Output' })
  /** @type {{pid?: number} | null} */
  let running = null
  let length = 0

  /** @type {(kind: string, text: string) => void} */
  const print = (kind, text) => {
    const isAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 8
    const shown = visible(text.replace(TERMINAL_CODES, '').replace(/\r\n?/g, '\n'))
    output.append(h('span', { class: kind }, shown))
    length += shown.length
    while (length > MAX_OUTPUT && output.firstChild) length -= output.removeChild(output.firstChild).textContent?.length ?? 0
    if (isAtEnd) output.scrollTop = output.scrollHeight
  }

  /** @type {(kind: string, text: string) => void} */
  const printLine = (kind, text) => print(kind, `${output.lastChild?.textContent?.endsWith('\n') === false ? '\n' : ''}${text}\n`)

  /** @type {(line: string, process: {pid?: number}) => Promise<void>} */
  const follow = async (line, process) => {
    const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() }
    for await (const { start, data, end } of run(sandbox, line, signal)) {
      process.pid ??= start?.pid
      for (const [stream, decoder] of Object.entries(decoders)) {
        if (!data?.[stream]) continue
        print(stream, decoder.decode(Uint8Array.from(atob(data[stream]), (byte) => byte.charCodeAt(0)), { stream: true }))
      }
      if (end) printLine('status', end.status)
    }
  }

  /** @type {(event: SubmitEvent) => Promise<void>} */
  const submit = async (event) => {
    event.preventDefault()
    const line = input.value.trim()
    if (running || !line) return
    input.value = ''
    printLine('prompt', `$ ${line}`)
    running = {}
    stopButton.hidden = false
    button.setAttribute('aria-disabled', 'true')
    await follow(line, running).catch((error) => printLine('stderr', messageOf(error)))
    running = null
    if (document.activeElement === stopButton) input.focus()
    stopButton.hidden = true
    button.removeAttribute('aria-disabled')
  }

  const stop = () => running?.pid && call(sandbox, 'process.Process/SendSignal', { process: running, signal: 'SIGNAL_SIGKILL' })
    .catch((error) => toast('failure', messageOf(error)))
  const stopButton = h('button', { type: 'button', class: 'danger', hidden: true, click: stop }, 'Stop')

  return h('div', { class: 'card' },
    h('form', { class: 'bar', submit }, input, button, stopButton),
    output,
    h('footer', { class: 'muted' }, 'Each command runs in a new shell, and carries on if you leave this page.'))
}
