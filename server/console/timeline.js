// A sandbox's audit log, newest first.

import { get } from './api.js'
import { empty, h, loading, poll, redraw } from './dom.js'
import { bytes, clock, counted, visible } from './format.js'

/** @typedef {{timestamp: string, message: string, fields: Record<string, string | undefined>}} Entry */

const FIRST_COUNT = 100
const MAX_COUNT = 1000
const UNSHOWN = ['seq', 'hash', 'source']

/** @type {(entry: Entry) => boolean} */
const isBlocked = ({ fields }) => fields.allowed === 'false'

/** @type {(argv?: string) => string} */
function commandLine(argv = '[]') {
  const parts = JSON.parse(argv)
  return parts.slice(parts.slice(0, 3).join(' ') === '/bin/bash -l -c' ? 3 : 0).join(' ')
}

/** @type {(entry: Entry) => string} */
function summarize({ message: event, fields }) {
  const destination = fields.port ? `${fields.host}:${fields.port}` : fields.host
  /** @type {(...parts: (string | false | undefined)[]) => string} */
  const words = (...parts) => parts.filter(Boolean).join(' ')
  switch (event) {
    case 'create': return words('from', fields.template ?? fields.image)
    case 'command': return commandLine(fields.argv)
    case 'exit': return words(fields.exit_code && `status ${fields.exit_code}`, fields.duration_ms && `after ${fields.duration_ms} ms`)
    case 'lookup': case 'connection': return words(destination)
    case 'request': return words(fields.method, `${destination}${fields.path ?? ''}`, fields.status && `→ ${fields.status}`)
    case 'visitor': return `to port ${fields.port}`
    case 'transferred': case 'save': return words(fields.bytes && bytes(Number(fields.bytes)))
    default: return words(fields.alert, fields.op, fields.direction, fields.path, fields.key, fields.to)
  }
}

/** @type {(id: string, signal: AbortSignal) => HTMLElement} */
export function timeline(id, signal) {
  /** @type {Entry[] | null} */
  let entries = null
  let count = FIRST_COUNT
  const opened = new Set()
  const list = h('div', {}, loading())
  const blockedCount = h('span')
  const onlyBlocked = h('input', { type: 'checkbox', change: () => draw() })

  /** @type {(entry: Entry) => HTMLElement} */
  const item = (entry) => {
    const { seq } = entry.fields
    const fields = Object.entries(entry.fields).filter(([name]) => !UNSHOWN.includes(name))
    return h('li', { class: isBlocked(entry) && 'blocked' },
      h('details', { open: opened.has(seq), toggle: ({ target }) => (target.open ? opened.add(seq) : opened.delete(seq)) },
        h('summary', { 'data-key': seq },
          h('time', { title: entry.timestamp }, clock(entry.timestamp)),
          h('b', {}, isBlocked(entry) ? 'blocked' : entry.message),
          h('span', {}, visible(summarize(entry).slice(0, 300)))),
        h('pre', {}, visible(fields.map(([name, value]) => `${name}: ${value}`).join('\n')) || 'No details')))
  }

  const showMore = () => {
    count = MAX_COUNT
    refresh()
  }

  const draw = () => {
    if (!entries) return
    const blocked = entries.filter(isBlocked)
    const shown = onlyBlocked.checked ? blocked : entries
    const hasMore = entries.length === count
    blockedCount.textContent = `Only what was blocked (${blocked.length})`
    redraw(list, [entries[0]?.fields.seq, entries.length, onlyBlocked.checked], () => [
      shown.length > 0 ? h('ol', { class: 'timeline' }, ...shown.map(item)) : empty('Nothing has been blocked'),
      hasMore && h('footer', {},
        h('span', { class: 'muted' }, `The latest ${counted(count, 'record')}`),
        count < MAX_COUNT && h('button', { click: showMore }, 'Show more')),
    ])
  }

  const { notice, refresh } = poll(signal, 3000, async () => {
    entries = (await get(`v2/sandboxes/${id}/logs?direction=backward&limit=${count}`, signal)).logs
    draw()
  })
  return h('div', {}, notice,
    h('div', { class: 'card' },
      h('div', { class: 'bar' }, h('h2', {}, 'Audit log'), h('label', { class: 'check' }, onlyBlocked, blockedCount)),
      list))
}
