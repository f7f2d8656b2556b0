// The ports on which a sandbox's programs listen.

import { readStart } from './api.js'
import { empty, failure, h, loading, show, table } from './dom.js'

const AGENT_PORTS = [49983, 49984]
const MAX_TABLE = 1 << 20
/** In `/proc/net/tcp`, a socket's number, its own address and port, its peer's, and the state of listening. */
const LISTENING = /^ *\d+: [0-9A-F]+:([0-9A-F]{4}) 0+:0000 0A /gm

/** @type {import('./sandbox.js').Tab} */
export function portsTab(sandbox, signal) {
  const content = h('div')
  const isPublic = sandbox.network.allowPublicTraffic

  /** @type {(port: number) => import('./dom.js').Child[]} */
  const row = (port) => {
    const href = `${location.protocol}//${port}-${sandbox.sandboxID}.${sandbox.domain}/`
    return [
      String(port),
      isPublic ? h('a', { href, target: '_blank', rel: 'noopener noreferrer' }, href) : h('code', {}, href),
      isPublic ? 'Anybody with the address' : 'Only with the sandbox’s token',
    ]
  }

  const load = async () => {
    const tables = await Promise.all(['tcp', 'tcp6'].map((name) => readStart(sandbox, `/proc/net/${name}`, MAX_TABLE, signal)))
    const found = tables.flatMap(([text]) => [...text.matchAll(LISTENING)].map(([, digits]) => parseInt(digits, 16)))
    const ports = [...new Set(found)].filter((port) => !AGENT_PORTS.includes(port)).sort((left, right) => left - right)
    if (ports.length === 0) return empty('Nothing is listening', h('p', {}, 'Start a server in the sandbox, and look again.'))
    return table(['Port', 'Address', 'Who can reach it'], ports.map(row))
  }

  const refresh = async () => {
    show(content, loading())
    show(content, await load().catch(failure))
  }

  refresh()
  return h('div', { class: 'card' },
    h('div', { class: 'bar' }, h('h2', {}, 'Listening ports'), h('button', { click: refresh }, 'Look again')),
    content)
}
