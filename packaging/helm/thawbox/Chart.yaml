apiVersion: v2
name: thawbox
description: Disposable Linux computers for AI agents, behind E2B's API
type: application
version: 0.1.0
appVersion: 0.1.0
